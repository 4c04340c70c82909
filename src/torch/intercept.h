#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function_hook.h>

#include <functional>
#include <memory>

#include "covey/group.h"

/// LibTorch's modules have no hooks and their forward() is not virtual. So the tensors that Covey cares about carry an
/// extra dispatch key, which routes a few operators on them here and lets all others pass. Other tensors of the process
/// are not affected.
namespace covey::torch {

/// A tensor over the same memory that carries the key. Its views inherit it.
at::Tensor intercepted(const at::Tensor& tensor);

/// Hangs on a parameter's accumulator, and so runs once all uses of the parameter in a backward pass are done.
/// A linear layer that finds it there writes the weight's gradient straight into `slot`.
class ArenaHook final : public ::torch::autograd::FunctionPostHook {
 public:
  ArenaHook(at::Tensor gradient_slot, DType type, std::function<void(bool known_finite)> on_ready)
      : slot(std::move(gradient_slot)), dtype(type), on_ready_(std::move(on_ready)) {}

  ::torch::autograd::variable_list operator()(const ::torch::autograd::variable_list& outputs,
                                              const ::torch::autograd::variable_list& /*inputs*/) override {
    on_ready_(std::exchange(finite_at, -1) == slot._version());
    return outputs;
  }

  at::Tensor slot;
  DType dtype;
  std::int64_t finite_at = -1;  ///< The version of `slot` that is known to be finite.

 private:
  std::function<void(bool)> on_ready_;
};

/// While it lives, a batch norm whose weight or running mean is `marker` takes its statistics over all workers.
struct SynchronisedBatchNorm {
  Group group;
  std::function<double()> pass_weight;
};
void synchronise_batch_norm(const at::Tensor& marker, const std::shared_ptr<SynchronisedBatchNorm>& with);

}  // namespace covey::torch
