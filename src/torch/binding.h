#pragma once

#include <torch/nn/module.h>

#include "strategy/strategy.h"
#include "torch/intercept.h"

namespace covey::torch {

/// Ties a module's tensors to a strategy's arena, and tells the strategy what happens to their gradients.
class Binding {
 public:
  Binding(const Group& group, ::torch::nn::Module& model, const TrainingOptions& options);
  Binding(const Binding&) = delete;
  Binding& operator=(const Binding&) = delete;
  ~Binding();

  [[nodiscard]] Strategy& strategy() const { return *strategy_; }
  [[nodiscard]] std::size_t size() const { return parameters_.size(); }
  [[nodiscard]] std::size_t index_of(const at::Tensor& parameter) const;
  [[nodiscard]] std::vector<Tensor> state() const;
  [[nodiscard]] Place& place(std::size_t index) const { return *parameters_.at(index).place; }
  [[nodiscard]] const std::vector<at::Tensor>& buffers() const { return buffers_; }
  [[nodiscard]] const at::Device& device() const { return device_; }
  [[nodiscard]] bool has_batch_norm() const { return has_batch_norm_; }
  [[nodiscard]] bool synchronises_batch_norm() const { return has_batch_norm_ && batch_norm_; }

  /// Catches up with whatever happened outside a backward pass: gradients cleared or edited, tensors replaced.
  void notice_changes();
  /// Points each grad() at the arena if the strategy has a gradient for it, and clears it if not.
  void show_gradients();
  void clear_gradients();
  void follow_plan();
  /// Tells autograd that the weights have changed, and takes up a new plan.
  void mark_updated(bool split_alone = false);

 private:
  struct Parameter {
    at::Tensor tensor;
    std::shared_ptr<Place> place;
    at::Tensor weights;  // Views of the arena.
    at::Tensor gradient;
    std::int64_t gradient_version = 0;
    decltype(::torch::autograd::impl::grad_accumulator(tensor)) accumulator;
    std::uintptr_t hook = 0;
  };

  [[nodiscard]] at::Tensor view(Arena::Half half, std::size_t index) const;
  /// On a GPU, the first call allocates the gradient of a frozen parameter.
  at::Tensor& gradient_of(std::size_t index);
  [[nodiscard]] std::int64_t count_versions() const;
  void hook(std::size_t index);
  void unhook(std::size_t index);
  /// Moves a gradient that autograd made into the arena. Returns true if it has changed since the last call.
  bool take_gradient(std::size_t index);

  std::vector<std::pair<std::string, at::Tensor>> named_;
  at::Device device_ = at::kCPU;
  std::vector<Parameter> parameters_;
  std::int64_t versions_ = 0;  // The weights' version counters, summed after the last update.
  std::vector<at::Tensor> buffers_;
  std::vector<std::span<std::byte>> buffer_places_;
  std::shared_ptr<Strategy> strategy_;
  std::shared_ptr<SynchronisedBatchNorm> batch_norm_;
  bool has_batch_norm_ = false;
};

}  // namespace covey::torch
