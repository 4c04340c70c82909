#pragma once

#include "cluster/records.h"
#include "store/url.h"

namespace covey::cluster {

struct AgentOptions {
  std::string cluster;  ///< If this and default_cluster() are empty, this host's first agent serves the store.
  int port = store::kEmbeddedPort;
  std::string name;
  std::string address;
  std::string announced;  ///< HOST[:PORT]
  Resources offered;
};

/// Offers this host to a cluster and runs the tasks that it is given, until a signal comes.
int run_agent(const AgentOptions& options);

}  // namespace covey::cluster
