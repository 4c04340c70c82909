#pragma once

#include "cluster/backups.h"
#include "cluster/client.h"

namespace covey::cluster {

struct Gathered {
  std::size_t files = 0;
  bool is_whole = true;  ///< No checkpoint was refused that would have been the furthest.
};

/// Copies into `folder` what a job, and any that it continues, has written. `backups` keeps what that replaces.
Gathered gather_results(const ClusterClient& client, const Job& job, const std::filesystem::path& folder,
                        Backups* backups = nullptr);

}  // namespace covey::cluster
