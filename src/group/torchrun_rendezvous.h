#pragma once

#include "covey/group.h"

namespace covey {

/// Meets through the store of torchrun's agent, which listens on `options.port`. Rank 0 generates and distributes the
/// job's key, unless the options have one.
std::shared_ptr<Rendezvous> make_torchrun_rendezvous(const GroupOptions& options);

}  // namespace covey
