#pragma once

#include "torch/chain_stage.h"

namespace covey::torch {

/// Collective. Runs the call wherever the plan says, and returns the mean loss over the global batch.
/// `is_trained` is by parameter. With `can_redo_steps`, the loop takes its batches from the optimizer's sampler.
double forward_backward(Binding& binding, const ChainCall& call, const std::vector<bool>& is_trained,
                        bool can_redo_steps);

}  // namespace covey::torch
