#include <fstream>
#include <numeric>

#include "base/text.h"
#include "group/communicator.h"
#include "group/discovery.h"
#include "group/tcp_rendezvous.h"

namespace covey {
namespace {

// Tells Covey's launcher that this process is about to fail only because another one did.
void mark_as_victim() {
  if (const auto path = get_variable(kVictimFileVariable)) std::ofstream(*path) << "victim";
}

void destroy(net::Engine* engine) {
  if (engine->is_forked_copy()) return;  // Its threads and its place in the job are the parent's.
  if (std::uncaught_exceptions() > 0) engine->abort("an exception ended its work");
  delete engine;
}

net::PortRange ports_of(const GroupOptions& options) {
  return {options.first_port, options.last_port, options.port > 0 ? options.port : -1};
}

net::Mesh connect(const GroupOptions& options) {
  try {
    return net::connect_mesh({.rank = options.rank,
                              .size = options.size,
                              .host = options.host,
                              .ports = ports_of(options),
                              .shared_memory = options.transport != Transport::tcp,
                              .timeout = options.timeout,
                              .interrupt = options.interrupt,
                              .rendezvous = options.rendezvous});
  } catch (const PeerError&) {
    mark_as_victim();
    throw;
  }
}

}  // namespace

Group init(const GroupOptions& options) {
  if (options.size < 1 || options.size > kMaxRanks || options.rank < 0 || options.rank >= options.size) {
    fail("rank ", options.rank, " of ", options.size, " is impossible; a job has 1 to ", kMaxRanks, " ranks, from 0");
  }
  GroupOptions named = options;
  if (named.host.empty()) named.host = net::host_name();
  if (!named.rendezvous) named.rendezvous = make_tcp_rendezvous(named);
  const net::Engine::Settings settings{.timeout = options.timeout,
                                       .interrupt = options.interrupt,
                                       .on_peer_failure = mark_as_victim,
                                       .key = named.rendezvous->key(),
                                       .ports = ports_of(options),
                                       .start_timeout = options.start_timeout,
                                       .shared_memory = options.transport != Transport::tcp,
                                       .servers = options.servers};
  const std::shared_ptr<net::Engine> engine(new net::Engine(connect(named), settings), destroy);
  std::vector<int> members(options.size);
  std::iota(members.begin(), members.end(), 0);
  return Group(std::make_shared<Communicator>(engine, std::move(members), 0, options.role, options.algorithm));
}

}  // namespace covey
