#pragma once

#include "covey/plan.h"
#include "plan/plan.h"
#include "plan/profile.h"

namespace covey::plan {

/// The plan with the shortest predicted step that a local search finds. On one host it depends on shapes alone, so
/// that runs repeat.
Plan choose(const Model& model, const Profile& profile);

/// With figures if there is a profile, and then also with the hosts that slow the job down.
PlanSummary summarise(const Model& model, const Plan& plan, const Profile* profile);

/// The same global batch on `cluster`, whose machines are like the fastest one measured.
Profile imagine(Profile profile, const Cluster& cluster);

}  // namespace covey::plan
