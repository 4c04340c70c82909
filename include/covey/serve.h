#pragma once

#include "covey/group.h"

namespace covey {

/// Serves a job's workers on `options.port`, which discover() finds for a `ps` task. Returns when they have all left,
/// and throws if one was lost. With `stay`, it serves one job after another until SIGTERM.
void serve(const GroupOptions& options = discover(), bool stay = false);

}  // namespace covey
