#pragma once

#include <ATen/ops/cat.h>

#include <map>

#include "torch/operators.h"

namespace covey::torch {

/// Weight gradients that a pipeline's stage keeps as their factors, until it would otherwise wait.
class PutOff {
 public:
  void add(const at::Tensor& weight, ArenaHook& hook, const at::Tensor& output, const at::Tensor& input) {
    Pending& pending = pending_.try_emplace(mark_of(weight).place->index, Pending{weight, &hook}).first->second;
    pending.outputs.push_back(output.detach());
    pending.inputs.push_back(input.detach());
    const std::size_t bytes = output.nbytes() + input.nbytes() + 1;
    pending.bytes += bytes;
    bytes_ += bytes;
  }

  /// Takes the weight that has the most micro-batches, since one thick product is faster than several thin ones.
  void compute_one() {
    const auto most = std::ranges::max_element(pending_, {}, [](const auto& one) { return one.second.inputs.size(); });
    const Pending pending = std::move(pending_.extract(most).mapped());
    bytes_ -= pending.bytes;
    const Passing passing;
    const at::NoGradGuard no_grad;
    write_gradient(pending.weight, *pending.hook, at::cat(pending.outputs), at::cat(pending.inputs));
    pending.hook->report(false);
  }

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  struct Pending {
    at::Tensor weight;
    ArenaHook* hook;
    std::vector<at::Tensor> outputs;
    std::vector<at::Tensor> inputs;
    std::size_t bytes = 0;
  };

  std::map<std::size_t, Pending> pending_;
  std::size_t bytes_ = 0;
};

}  // namespace covey::torch
