#pragma once

#include "covey/torch.h"
#include "torch/binding.h"

namespace covey::torch {

/// One call of forward_backward() on one worker.
struct ChainCall {
  const Chain& chain;
  const Loss& loss;
  const Count& count;
  at::Tensor inputs;
  at::Tensor targets;

  [[nodiscard]] double samples_in(const at::Tensor& some) const {
    return count ? count(some) : static_cast<double>(some.size(0));
  }
};

/// Collective. Times the chain on a few rows, and has the core's planner choose. `rows` is by rank. The planner's
/// units are the start, the links and the loss.
void rehearse(Binding& binding, const ChainCall& call, std::span<const std::int64_t> rows,
              const std::vector<bool>& is_trained);

/// Collective. Runs this worker's stage, with `scale` as the factor on each sample's loss. Returns the sum of all
/// samples' losses.
double run_stage(Binding& binding, const ChainCall& call, const pipeline::Stages& stages,
                 std::span<const std::int64_t> rows, double scale);

}  // namespace covey::torch
