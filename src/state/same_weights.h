#pragma once

#include <functional>

#include "covey/group.h"
#include "state/arena.h"

namespace covey {

/// Collective. Gives all ranks rank 0's weights, and sends only the parameters whose checksums differ. If `includes` is
/// given, it chooses the parameters, alike on all ranks.
void take_weights_of_rank_zero(const Group& group, const Arena& arena,
                               const std::function<bool(std::size_t)>& includes = {});

}  // namespace covey
