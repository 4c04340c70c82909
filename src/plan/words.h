#pragma once

#include "covey/plan.h"

namespace covey::plan {

/// Describes the workers and their link, as in "2 workers at 100 Mbit/s with 0.1 ms of delay".
std::string setting(const PlanSummary& summary);
/// Describes the plan's choices for the log.
std::string in_one_line(const PlanSummary& summary);
std::string milliseconds(double seconds);
/// Returns words such as "1.6 times as fast" for a ratio of speeds.
std::string speed(double gain);
std::string amount(double bytes);
/// Formats a rate that is given in bytes a second.
std::string link_rate(double bytes);

}  // namespace covey::plan
