#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "torch/intercept.h"

/// What intercept.cpp routes operators to.
namespace covey::torch {

using OptionalTensor = std::optional<at::Tensor>;

/// This is the one key above autograd that LibTorch leaves unclaimed. PyTorch reserves it for its own tests.
constexpr auto kKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

/// While one lives, this thread's operators are not intercepted.
struct Passing : c10::impl::ExcludeDispatchKeyGuard {
  Passing() : ExcludeDispatchKeyGuard(kKey) {}
};

/// The result keeps the tensor alive, which must be contiguous and two-dimensional.
Matrix as_matrix(const at::Tensor& tensor);

// linear.cpp
/// Returns null unless this is a plain backward(), in which no other hook wants to see the weight's gradient.
ArenaHook* hook_to_write_through(const at::Tensor& weight);
/// A layer calls the first before it adds factors to the weight's gradient, and the second afterwards.
void catch_up_with_gradient(const at::Tensor& weight, const ArenaHook& hook);
void show_factors(const at::Tensor& weight, const ArenaHook& hook);
/// Writes or adds `output.t() * input` to the weight's gradient in the arena.
void write_gradient(const at::Tensor& weight, ArenaHook& hook, const at::Tensor& output, const at::Tensor& input);
at::Tensor whole_linear(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias);
at::Tensor whole_embedding(const at::Tensor& input, const at::Tensor& weight, std::int64_t padding);

// split.cpp
at::Tensor split_layer(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias, bool embedding);
at::Tensor reveal(Hidden& hidden);
/// Runs the operator on this worker's shard of a hidden first argument. Returns false if that cannot be done.
bool run_on_shard(const c10::OperatorHandle& op, std::string_view name, c10::Stack& stack);

// batch_norm.cpp
at::Tensor normalise_batch(const at::Tensor& given, const OptionalTensor& weight, const OptionalTensor& bias,
                           const OptionalTensor& running_mean, const OptionalTensor& running_var, bool training,
                           double momentum, double eps, bool cudnn);

}  // namespace covey::torch
