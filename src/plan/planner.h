#pragma once

#include "covey/plan.h"
#include "plan/plan.h"
#include "plan/profile.h"

namespace covey::plan {

/// Returns the plan with the shortest predicted step that a local search finds. On one host the result depends on
/// shapes alone, so that runs are repeatable.
Plan choose(const Model& model, const Profile& profile);

/// Within a host, traffic is cheap. But factors that are much smaller than the gradient spare its trip through memory.
bool gains_from_factors_within_a_host(const Model& model, const Profile& profile, std::size_t parameter);

/// With a profile, the summary has predicted figures and names the ranks that slow the job down.
PlanSummary summarise(const Model& model, const Plan& plan, const Profile* profile);

}  // namespace covey::plan
