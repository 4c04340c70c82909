#pragma once

#include "covey/group.h"

namespace covey {

/// Rank 0 listens on `options.port`, collects every rank's card (how to reach it) and sends all cards to every rank.
std::shared_ptr<Rendezvous> make_tcp_rendezvous(const GroupOptions& options);

}  // namespace covey
