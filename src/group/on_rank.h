#pragma once

#include "covey/group.h"

namespace covey {

/// Collective: runs `action` on one rank and gives every rank its result, or its error.
std::string on_rank(const Group& group, int rank, const std::function<std::string()>& action);

}  // namespace covey
