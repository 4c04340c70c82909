#pragma once

#include "covey/group.h"
#include "kernels/update.h"
#include "net/memory.h"
#include "state/tensor.h"

namespace covey {

/// Keeps a model's buffers alike on all workers. One that some workers changed during a step becomes the weighted
/// mean of their values, or the first one's value if it holds integers. Constant ones cause no traffic.
class Buffers {
 public:
  /// Collective: all workers take rank 0's values.
  Buffers(Group group, std::vector<Tensor> tensors);

  [[nodiscard]] std::size_t size() const { return tensors_.size(); }
  [[nodiscard]] const std::vector<Tensor>& tensors() const { return tensors_; }
  void move(std::span<const std::span<std::byte>> places) { move_tensors(tensors_, places); }
  /// Works on its own copies from now on.
  void let_go();
  /// Takes the present values as agreed.
  void remember();
  void find_changed(std::span<std::uint8_t> changed) const;
  /// Collective. `changed` and `weights` are by rank. A change that only workers of weight 0 made is undone.
  void merge(std::span<const std::span<const std::uint8_t>> changed, std::span<const double> weights);

 private:
  Group group_;
  std::vector<Tensor> tensors_;
  std::vector<std::vector<std::byte>> agreed_;
  std::shared_ptr<net::Memory> gathered_;
  std::vector<kernels::Term> terms_;
};

}  // namespace covey
