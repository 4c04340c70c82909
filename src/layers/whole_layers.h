#pragma once

#include "worker/local_gradients.h"

namespace covey {

/// Handles the passes through linear and embedding layers that are not split. An embedding's input is one column of
/// int64.
class WholeLayers {
 public:
  enum class Outcome : std::uint8_t {
    declined,  ///< The adapter computes the weight's gradient.
    factors,   ///< The gradient is in the factor buffer, and the arena is unchanged.
    written  ///< The gradient is in the arena. The adapter reports it when done with the weight, as for its own writes.
  };

  WholeLayers(Worker& worker, LocalGradients& gradients) : worker_(worker), gradients_(gradients) {}

  [[nodiscard]] bool sends_factors(std::size_t parameter) const;
  /// Whether the parameter's gradient from other layers should be reported at once, not after the backward pass.
  [[nodiscard]] bool hurries_other_uses(std::size_t parameter) const;

  /// Starts sending a linear layer's input during the forward pass, if it is a factor. leave_linear() takes the result.
  Matrix enter_linear(std::size_t parameter, const Matrix& input);
  Outcome leave_linear(std::size_t parameter, const Matrix& entered, const Matrix& output_gradient,
                       bool passes_gradient_back);
  /// `adds` says that the arena has a gradient already.
  Outcome leave_embedding(std::size_t parameter, const Matrix& input, const Matrix& output_gradient,
                          std::int64_t padding, bool adds);

  /// Multiplies this worker's own factors out into the arena, for code that wants to see its gradient there.
  void fold(std::size_t parameter);
  /// Does so for all parameters, since a new plan has no place for the old one's factors.
  void fold_all();

  /// The next two methods tell the planner about the model, and matter only while this is true.
  [[nodiscard]] bool watches() const { return worker_.observer.watches; }
  void note_feeds(std::size_t from, std::size_t to) { worker_.observer.use(from).feeds = static_cast<int>(to); }
  void note_other_use(std::size_t parameter) { worker_.observer.use(parameter).used_elsewhere = true; }

 private:
  [[nodiscard]] bool is_within_budget(std::size_t parameter, std::size_t bytes) const;
  void multiply_out(std::size_t parameter);
  void record(std::size_t parameter, const Matrix& left, const Matrix& right);

  Worker& worker_;
  LocalGradients& gradients_;
  std::uint64_t passes_ = 0;
};

}  // namespace covey
