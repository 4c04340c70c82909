#pragma once

#include "cluster/launch.h"

namespace covey::cluster {

/// Runs the job to its end, and returns the status of the first rank that failed by its own fault. If none did, it
/// returns 0 once the job's results are on this host.
int launch(const Launch& job);

}  // namespace covey::cluster
