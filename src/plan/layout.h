#pragma once

#include "covey/training.h"
#include "plan/plan.h"

namespace covey::plan {

bool is_hybrid(const TrainingOptions& options);
/// Only a sum can be made from factors.
bool adds_gradients(Combine combine);

/// Whether the options or the model leave the planner no say.
bool is_laid_out(const Model& model, const TrainingOptions& options);

/// The plan that a job starts with: the options' layout, and gradients for the rest. Given a mesh or meta layers but
/// no layout, `hybrid` splits embeddings, and linear layers in pairs as they come. Explains a layout that cannot be.
Plan lay_out(const Model& model, const TrainingOptions& options, int workers);

}  // namespace covey::plan
