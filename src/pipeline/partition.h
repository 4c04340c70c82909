#pragma once

#include <optional>

#include "pipeline/workload.h"

namespace covey::pipeline {

constexpr int kMaxStages = 32;

/// Returns the stages with the shortest predicted step that a local search finds. That may be the fastest worker alone.
/// With `uses_all`, every worker gets a stage for as long as the model has blocks to give.
/// It returns nothing if the workload fixes more stages than the model can fill.
std::optional<Stages> partition(const Workload& workload, bool uses_all);

/// Returns the predicted seconds of a step, times a penalty if the stages do not fit in memory.
double rating(const Workload& workload, const Stages& stages);

}  // namespace covey::pipeline
