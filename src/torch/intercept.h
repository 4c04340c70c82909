#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function_hook.h>

#include <functional>
#include <memory>

#include "strategy/strategy.h"

/// LibTorch's modules have no hooks and their forward() is not virtual. So the tensors that Covey cares about carry an
/// extra dispatch key, which routes operators on them here. Other tensors of the process are not affected.
namespace covey::torch {

DType core_dtype(const std::string& name, const at::Tensor& tensor);

class PutOff;

/// One parameter, as its strategy knows it.
struct Place {
  std::weak_ptr<Strategy> strategy;
  std::shared_ptr<Strategy>
      lasting;  ///< It is set once the layer is split or staged, so that the layer outlives the optimizer.
  std::size_t index = 0;
  const c10::TensorImpl* parameter = nullptr;
  bool factored = false;      ///< Its grad() stands for factors, and the arena holds nothing yet.
  bool is_in_pass = false;    ///< This worker is running it as its stage of a pipeline.
  PutOff* put_off = nullptr;  ///< If this is set, it takes the factors of the weight's gradient.
};

struct Hidden;

/// What an intercepted tensor is.
struct Mark {
  enum class Kind : std::uint8_t { none, weights, transposed_weights, gradient, meta, hidden };

  Kind kind = Kind::none;
  std::shared_ptr<Place> place;
  at::Tensor parameter;  ///< The original parameter, if the kind is `transposed_weights`.
  std::shared_ptr<Hidden> hidden;
};

/// Returns a tensor over the same memory that carries the dispatch key and the mark. Views inherit only the key.
at::Tensor intercepted(const at::Tensor& tensor, Mark mark);
const Mark& mark_of(const at::Tensor& tensor);
/// Returns the tensor with all its values in place, wherever the plan keeps them.
at::Tensor made_whole(const at::Tensor& tensor);

/// This hook is attached to a parameter's gradient accumulator, so it runs once a backward pass is done with the
/// parameter. A layer that finds it there writes the weight's gradient straight into `slot`, or hands over its factors.
class ArenaHook final : public ::torch::autograd::FunctionPostHook {
 public:
  ArenaHook(at::Tensor gradient_slot, std::function<void(bool known_finite, bool from_elsewhere)> on_ready)
      : slot(std::move(gradient_slot)), on_ready_(std::move(on_ready)) {}

  ::torch::autograd::variable_list operator()(const ::torch::autograd::variable_list& outputs,
                                              const ::torch::autograd::variable_list& inputs) override {
    report(inputs.at(0).defined());
    return outputs;
  }
  void report(bool from_elsewhere) { on_ready_(std::exchange(finite_at, -1) == slot._version(), from_elsewhere); }

  at::Tensor slot;
  std::int64_t finite_at = -1;  ///< The version of `slot` that is known to be finite.

 private:
  std::function<void(bool, bool)> on_ready_;
};

/// While it lives, a batch norm whose weight or running mean is `marker` takes its statistics over all workers.
struct SynchronisedBatchNorm {
  Group group;
  std::function<double()> pass_weight;
};
void synchronise_batch_norm(const at::Tensor& marker, const std::shared_ptr<SynchronisedBatchNorm>& with);

}  // namespace covey::torch
