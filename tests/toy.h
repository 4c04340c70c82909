#pragma once

#include <deque>

#include "base/text.h"
#include "engine/make_strategy.h"

namespace covey::test {

/// A model with no framework: flat float32 parameters whose gradients a test writes itself.
class Toy {
 public:
  /// A shape of one dimension may be written as its size.
  struct Shape : std::vector<std::int64_t> {
    Shape(std::int64_t size) : vector{size} {}
    Shape(std::int64_t rows, std::int64_t columns) : vector{rows, columns} {}
  };

  Toy(const Group& group, const std::vector<Shape>& shapes, const Rule& rule, const TrainingOptions& options = {},
      ModelDescription model = {}) {
    std::deque<std::vector<float>> zeros;
    for (const Shape& shape : shapes) {
      Tensor& tensor = model.parameters.emplace_back(Tensor{.name = cat("p", zeros.size()), .shape = shape});
      tensor.data = reinterpret_cast<std::byte*>(zeros.emplace_back(tensor.count() + 1).data());
    }
    strategy = make_strategy(group, model, options);
    strategy->set_rules({shapes.size(), rule});
  }

  [[nodiscard]] std::span<float> weights(std::size_t index) const {
    strategy->layout().wait_for_weights(index);
    const Tensor& tensor = strategy->arena().parameter(index);
    return {reinterpret_cast<float*>(tensor.data), tensor.count()};
  }

  /// A backward pass that gives element i of every parameter the gradient `gradient(its weight, i)`.
  template <class Gradient>
  void backward(Gradient gradient) const {
    strategy->layout().wait_for_weights(std::nullopt);
    for (std::size_t index = strategy->arena().size(); index-- > 0;) {
      auto* to = reinterpret_cast<float*>(strategy->arena().gradient(index));
      for (std::size_t i = 0; const float weight : weights(index)) *to++ = static_cast<float>(gradient(weight, i++));
      strategy->gradients().ready(index, false);
    }
  }

  StepResult step() {
    const StepResult result = strategy->step();
    for (std::size_t index = 0; index < strategy->arena().size(); ++index) strategy->gradients().dropped(index);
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
