#pragma once

#include "covey/training.h"
#include "plan/plan.h"

namespace covey::plan {

bool is_hybrid(const TrainingOptions& options);
/// Whether `combine` adds gradients. Sufficient factors need that, since they can only give a sum.
bool adds_gradients(Combine combine);

/// Whether the options or the model fix the plan, so that the planner has no choice.
bool is_laid_out(const Model& model, const TrainingOptions& options);

/// Returns a job's first plan: the options' layout, and `gradient` for the rest. Given a mesh or meta layers but no
/// layout, `hybrid` splits embeddings, and linear layers in consecutive pairs. It throws for an impossible layout.
Plan lay_out(const Model& model, const TrainingOptions& options, int workers);

}  // namespace covey::plan
