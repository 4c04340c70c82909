#pragma once

#include "covey/plan.h"

namespace covey::plan {

/// What was chosen, for the log.
std::string in_one_line(const PlanSummary& summary);
std::string milliseconds(double seconds);

}  // namespace covey::plan
