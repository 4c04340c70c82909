#pragma once

#include "covey/group.h"
#include "kernels/update.h"
#include "net/memory.h"
#include "state/tensor.h"

namespace covey {

/// Keeps a model's buffers alike on all workers. Unless a rule says otherwise, one that some workers changed during a
/// step becomes the weighted mean of their values, or the first one's value if it holds integers. Constant ones cause
/// no traffic.
class Buffers {
 public:
  /// Collective: all workers take rank 0's values. `rules` are those of `TrainingOptions::buffers`.
  Buffers(Group group, std::vector<Tensor> tensors, const std::vector<std::pair<std::string, std::string>>& rules = {});

  [[nodiscard]] std::size_t size() const { return tensors_.size(); }
  [[nodiscard]] const std::vector<Tensor>& tensors() const { return tensors_; }
  void move(std::span<const std::span<std::byte>> places) { move_tensors(tensors_, places); }
  /// Switches to private copies, since the framework's memory is going away.
  void let_go();
  /// Takes the present values as those on which all workers agree.
  void remember();
  void find_changed(std::span<std::uint8_t> changed) const;
  /// Collective. `changed` and `weights` are by rank. A change by a worker whose weight is negative is undone, and so
  /// is one with a weight of 0, unless it goes into a sum, a minimum or a maximum.
  void merge(std::span<const std::span<const std::uint8_t>> changed, std::span<const double> weights);

 private:
  enum class Merge : std::uint8_t { mean, sum, min, max, first, unchosen };

  /// Merges `terms_` into `result`, which may be one of them.
  void combine(std::size_t index, double total_weight, std::byte* result) const;
  void refuse_common_fall(std::size_t index) const;
  void tell_of_unchosen(const std::vector<std::string>& names) const;

  Group group_;
  std::vector<Tensor> tensors_;
  std::vector<Merge> merges_;
  std::vector<std::vector<std::byte>> agreed_;
  std::shared_ptr<net::Memory> gathered_;
  std::vector<kernels::Term> terms_;
};

}  // namespace covey
