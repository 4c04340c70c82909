#pragma once

namespace covey::cluster {

/// The remote end of a Sync. It serves requests from standard input.
int run_sync_host();

}  // namespace covey::cluster
