#pragma once

#include <algorithm>
#include <cmath>

namespace covey::cluster {

/// The failures of something that had run for this long are counted anew.
constexpr double kSteadySeconds = 600;

/// In seconds, before the start that follows so many failures. It stays short: a whole job may be waiting for it.
inline double back_off(int failures) { return std::min(8.0, std::pow(2.0, failures - 2)); }

}  // namespace covey::cluster
