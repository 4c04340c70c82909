#pragma once

#include "worker/local_gradients.h"

namespace covey {

/// The passes through linear and embedding layers that every worker has whole. An embedding's input is one column of
/// int64.
class WholeLayers {
 public:
  enum class Outcome : std::uint8_t {
    declined,  ///< The adapter computes the weight's gradient.
    factors,   ///< It is in the factor buffer, and the arena is as it was.
    written    ///< It is in the arena. The adapter reports that when it is done with the weight, as for its own writes.
  };

  WholeLayers(Worker& worker, LocalGradients& gradients) : worker_(worker), gradients_(gradients) {}

  [[nodiscard]] bool sends_factors(std::size_t parameter) const;
  /// Whether its gradient from other layers should be reported at once, not at the end of the backward pass.
  [[nodiscard]] bool hurries_other_uses(std::size_t parameter) const;

  /// In a linear layer's forward pass, where its input sets off. The result is for leave_linear().
  Matrix enter_linear(std::size_t parameter, const Matrix& input);
  Outcome leave_linear(std::size_t parameter, const Matrix& entered, const Matrix& output_gradient,
                       bool passes_gradient_back);
  /// `adds` says that the arena has a gradient already.
  Outcome leave_embedding(std::size_t parameter, const Matrix& input, const Matrix& output_gradient,
                          std::int64_t padding, bool adds);

  /// Multiplies this worker's own factors out into the arena, for code that wants to see its gradient there.
  void fold(std::size_t parameter);

  /// These tell the planner of the model, while it watches.
  [[nodiscard]] bool watches() const { return worker_.observer.watches; }
  void note_feeds(std::size_t from, std::size_t to) { worker_.observer.use(from).feeds = static_cast<int>(to); }
  void note_other_use(std::size_t parameter) { worker_.observer.use(parameter).used_elsewhere = true; }

 private:
  [[nodiscard]] bool is_within_budget(std::size_t parameter, std::size_t bytes) const;
  void record(std::size_t parameter, const Matrix& left, const Matrix& right);

  Worker& worker_;
  LocalGradients& gradients_;
  std::uint64_t passes_ = 0;
};

}  // namespace covey
