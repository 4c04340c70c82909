#pragma once

#include <deque>

#include "gpu/fabric.h"
#include "gpu/parameter_memory.h"
#include "state/arena.h"

namespace covey {

/// The twin of an arena on a GPU, into which the framework's tensors point. Its weights have the arena's layout. A
/// parameter that is frozen at the start gets room for a gradient only if it comes to have one.
///
/// A *resident* model steps on the GPU, and the host's arena serves only to start, save and load it. Otherwise it is
/// *staged*: the host's arena is pinned, gradients go down to it as they are made, and new weights come up.
class GpuArena {
 public:
  using Chosen = std::function<bool(std::size_t parameter)>;

  /// `is_frozen` must be the same on all workers. A resident model has a `fabric`, unless its worker is alone.
  GpuArena(std::shared_ptr<gpu::Gpu> device, std::span<const Tensor> parameters, std::vector<bool> is_frozen,
           bool resident, std::unique_ptr<gpu::Fabric> fabric);
  /// Call this before anything is copied.
  void attach(const Arena& host);

  [[nodiscard]] bool is_resident() const { return resident_; }
  [[nodiscard]] gpu::Gpu& gpu() const { return *gpu_; }
  [[nodiscard]] const std::shared_ptr<gpu::Gpu>& shared_gpu() const { return gpu_; }
  [[nodiscard]] std::unique_ptr<gpu::Fabric> take_fabric() { return std::move(fabric_); }
  [[nodiscard]] const std::vector<bool>& frozen_at_start() const { return is_frozen_; }
  /// Where a parameter's weights or gradient begin.
  [[nodiscard]] std::shared_ptr<std::byte> memory(Arena::Half half, std::size_t parameter);
  /// `offset` is in the host's arena, within that parameter.
  [[nodiscard]] std::byte* at(Arena::Half half, std::size_t parameter, std::size_t offset);

  /// Invalidates the host's copy of a gradient that something has written or dropped.
  void forget_copy(std::size_t parameter);
  void scale_gradient(std::size_t parameter, double ratio);
  /// Starts copying the gradient to the host. A later call of this or of fetch_gradients() then calls `landed`.
  void stage_gradient(std::size_t parameter, std::function<void()> landed);

  /// The copies that these two start are done when the side lane is.
  void fetch_gradients(const Chosen& exists);
  /// For a staged model, it fetches only the weights that have changed on the GPU since put().
  void fetch_weights();
  /// `is_due` may wait for the parameter. The caller's stream follows these copies. A resident model takes all of its
  /// weights, and never gradients.
  void put(Arena::Half half, const Chosen& is_due);
  /// Call this before the host's arena moves to other pages.
  void unpin();

  [[nodiscard]] std::uint32_t hash_of_weights();

 private:
  struct Download {
    std::size_t parameter;
    gpu::Gpu::Mark done;
    std::function<void()> landed;
  };

  void land_gradients(bool waits);
  void copy(Arena::Half half, std::size_t parameter, bool upwards);
  void take_fingerprints(gpu::Tally& tally, gpu::Gpu::Lane lane);

  std::shared_ptr<gpu::Gpu> gpu_;
  bool resident_;
  std::vector<bool> is_frozen_;
  std::shared_ptr<std::byte> weights_;
  gpu::ParameterMemory gradients_;
  std::vector<std::size_t> offsets_;
  std::vector<DType> dtypes_;
  std::array<std::shared_ptr<net::Memory>, 2> host_;
  std::array<std::shared_ptr<void>, 2> pins_;
  std::vector<bool> is_copied_;  // The gradient has been copied to the host, or is on its way.
  std::deque<Download> under_way_;
  gpu::KernelJobs jobs_;
  gpu::Tally as_put_;
  gpu::Tally as_found_;
  std::unique_ptr<gpu::Fabric> fabric_;
};

}  // namespace covey
