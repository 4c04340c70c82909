#pragma once

#include "covey/plan.h"

namespace covey::plan {

/// What was chosen, for the log.
std::string in_one_line(const PlanSummary& summary);
std::string milliseconds(double seconds);
std::string amount(double bytes);
/// From bytes a second.
std::string link_rate(double bytes);

}  // namespace covey::plan
