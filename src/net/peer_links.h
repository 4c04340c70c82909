#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "covey/rendezvous.h"
#include "net/link.h"

namespace covey::net {

/// One rank's connections to all the others. Every vector is by rank, and this rank's own entries are empty.
struct PeerLinks {
  int rank = 0;
  std::uint32_t generation = 0;
  std::vector<std::string> hosts;
  std::vector<int> islands;  ///< Ranks with the same number share memory.
  std::vector<Socket> controls;
  std::vector<std::unique_ptr<Link>> links;
};

struct LinkSettings {
  int rank = 0;
  int size = 1;
  std::uint32_t generation = 0;
  std::string host;
  PortRange ports;
  bool shared_memory = true;
  double timeout = 30;
  Interrupt interrupt;
  std::shared_ptr<Rendezvous> rendezvous;
  bool tls = false;
  std::function<std::unique_ptr<Link>(int peer)> make_link;  ///< If set, it replaces TCP and shared memory.
};

PeerLinks connect_peers(const LinkSettings& settings);

/// "rank 3 (host7)"
std::string rank_name(int rank, const std::string& host);

}  // namespace covey::net
