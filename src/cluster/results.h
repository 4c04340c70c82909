#pragma once

#include "cluster/client.h"

namespace covey::cluster {

struct Gathered {
  std::size_t files = 0;
  bool is_whole = true;  ///< No checkpoint was refused that would have been the furthest.
};

/// Copies into `folder` what a job, and any that it continues, has written.
Gathered gather_results(const ClusterClient& client, const Job& job, const std::filesystem::path& folder);

}  // namespace covey::cluster
