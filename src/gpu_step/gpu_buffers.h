#pragma once

#include "gpu/gpu.h"
#include "state/tensor.h"

namespace covey {

/// Pinned copies of tensors that lie outside the arena, on a GPU or not, for code that needs them in the host's memory.
class GpuBuffers {
 public:
  GpuBuffers(gpu::Gpu& gpu, std::vector<Tensor> tensors);

  [[nodiscard]] const std::vector<Tensor>& copies() const { return copies_; }
  /// Returns null unless one of the tensors begins at `place`.
  [[nodiscard]] std::byte* copy_of(const std::byte* place) const;
  void move(std::span<const std::span<std::byte>> places) { move_tensors(tensors_, places); }

  /// Copies the tensors to the host, after the work on the caller's stream.
  void fetch();
  /// Writes back the copies that have changed since fetch().
  void put_changed();

 private:
  gpu::Gpu& gpu_;
  std::vector<Tensor> tensors_;
  std::vector<Tensor> copies_;
  std::shared_ptr<std::byte> memory_;
  std::vector<std::byte> as_fetched_;
};

}  // namespace covey
