#pragma once

#include "state/tensor.h"

namespace covey {

/// Undoes what a bad batch does to a worker's buffers, such as batch norm's statistics, before they are averaged with
/// other workers'. A synchronous step needs none of this: it gives such a worker no weight.
class FiniteBuffers {
 public:
  /// `tensors` must outlive this object, and may move in memory.
  explicit FiniteBuffers(const std::vector<Tensor>& tensors);

  /// Keeps a copy of the present values, to restore later.
  void remember();
  /// Puts back each buffer that has gained a NaN. A program may fill a mask with infinities on purpose, so those count
  /// only in a running variance, or if the step's gradient was not finite either.
  void restore_spoiled(bool step_was_skipped);

 private:
  [[nodiscard]] bool has_changed(std::size_t index) const;

  const std::vector<Tensor>& tensors_;
  std::vector<std::vector<std::byte>> good_;
  bool has_logged_ = false;
};

}  // namespace covey
