#pragma once

#include "covey/group.h"

namespace covey {

/// Collective: runs `action` on one rank and gives every rank its result, or its error.
std::string on_rank(const Group& group, int rank, const std::function<std::string()>& action);

/// Collective: compares checksums to tell whether all ranks passed the same bytes.
bool is_alike_on_all(const Group& group, std::string_view own);

}  // namespace covey
