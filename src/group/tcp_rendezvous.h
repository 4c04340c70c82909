#pragma once

#include "covey/group.h"

namespace covey {

/// Rank 0 listens on `options.port`, collects every rank's card and hands them all back.
std::shared_ptr<Rendezvous> make_tcp_rendezvous(const GroupOptions& options);

}  // namespace covey
