#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "net/link_quality.h"

namespace covey::cluster {

struct Finding {
  /// A job runs despite a `warning`, but slowly, or only under some launchers.
  enum class Status : std::uint8_t { ok, warning, fault };

  std::string check;
  std::string subject;  ///< A host, or "A to B".
  Status status = Status::ok;
  std::string detail;
  std::string remedy;
  std::optional<net::LinkQuality> link;
};

/// Reaches the hosts as `covey run` would, and checks them and every link between them.
void examine(const std::vector<std::string>& hosts, const std::string& version,
             const std::function<void(const Finding&)>& report);

/// Checks the store of a standing cluster.
Finding examine_cluster(const std::string& url);

}  // namespace covey::cluster
