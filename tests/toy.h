#pragma once

#include "strategy/strategy.h"

namespace covey::test {

/// A model with no framework: flat float32 parameters whose gradients a test writes itself.
class Toy {
 public:
  Toy(const Group& group, const std::vector<std::int64_t>& sizes, const Rule& rule, const TrainingOptions& options = {},
      bool overlap_forward = false) {
    std::vector<float> zeros(std::ranges::max(sizes) + sizes.size());
    ModelDescription model{.overlap_forward = overlap_forward};
    for (const std::int64_t size : sizes) {
      model.parameters.push_back({.name = "p" + std::to_string(model.parameters.size()),
                                  .shape = {size},
                                  .data = reinterpret_cast<std::byte*>(&zeros[model.parameters.size()])});
    }
    strategy = make_strategy(group, model, options);
    strategy->set_rules({sizes.size(), rule});
  }

  [[nodiscard]] std::span<float> weights(std::size_t index) const {
    strategy->wait_for_weights(index);
    const Tensor& tensor = strategy->arena().parameter(index);
    return {reinterpret_cast<float*>(tensor.data), tensor.count()};
  }

  /// A backward pass that gives element i of every parameter the gradient `gradient(its weight, i)`.
  template <class Gradient>
  void backward(Gradient gradient) const {
    strategy->wait_for_weights(std::nullopt);
    for (std::size_t index = strategy->arena().size(); index-- > 0;) {
      auto* to = reinterpret_cast<float*>(strategy->arena().gradient(index));
      for (std::size_t i = 0; const float weight : weights(index)) *to++ = static_cast<float>(gradient(weight, i++));
      strategy->gradient_ready(index, false);
    }
  }

  StepResult step() {
    const StepResult result = strategy->step();
    for (std::size_t index = 0; index < strategy->arena().size(); ++index) strategy->gradient_dropped(index);
    return result;
  }

  [[nodiscard]] TrainingState state() const {
    TrainingState state;
    for (std::size_t index = 0; index < strategy->arena().size(); ++index)
      state.model.push_back(strategy->arena().parameter(index));
    return state;
  }

  std::unique_ptr<Strategy> strategy;
};

}  // namespace covey::test
