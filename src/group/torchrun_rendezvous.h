#pragma once

#include "covey/group.h"

namespace covey {

/// Through the store of torchrun's agent, which holds `options.port`. Rank 0 hands a key out, unless the options have
/// one.
std::shared_ptr<Rendezvous> make_torchrun_rendezvous(const GroupOptions& options);

}  // namespace covey
