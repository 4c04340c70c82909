#include "group/init.h"

#include <fstream>
#include <numeric>

#include "base/text.h"
#include "group/communicator.h"
#include "group/discovery.h"
#include "group/tcp_rendezvous.h"
#include "group/torchrun_rendezvous.h"
#include "net/mpi.h"

namespace covey {
namespace {

// Tells Covey's launcher that this process is about to fail only because another one did.
void mark_as_victim() {
  if (const auto path = get_variable(kVictimFileVariable)) std::ofstream(*path) << "victim";
}

void destroy(net::ProgressEngine* engine) {
  if (engine->is_forked_copy()) return;  // Its threads and its place in the job are the parent's.
  if (std::uncaught_exceptions() > 0) engine->abort("an exception ended its work");
  delete engine;
}

net::PortRange ports_of(const GroupOptions& options) {
  return {options.first_port, options.last_port, options.port > 0 ? options.port : -1};
}

std::shared_ptr<Rendezvous> choose_rendezvous(const GroupOptions& options) {
  if (options.size == 1) return make_tcp_rendezvous(options);
  if (options.meeting == Meeting::torchrun) return make_torchrun_rendezvous(options);
  if (options.meeting == Meeting::mpi) return net::make_mpi_rendezvous(options.rank, options.size, options.key);
  return make_tcp_rendezvous(options);
}

}  // namespace

Group connect_generation(const GroupOptions& options, std::uint32_t generation,
                         const std::function<void()>& while_connecting) {
  const bool shared_memory = options.transport == Transport::automatic;
  net::LinkSettings links{.rank = options.rank,
                          .size = options.size,
                          .generation = generation,
                          .host = options.host,
                          .ports = ports_of(options),
                          .shared_memory = shared_memory,
                          .timeout = options.timeout,
                          .interrupt = while_connecting,
                          .rendezvous = options.rendezvous,
                          .tls = options.tls};
  if (options.transport == Transport::mpi && options.size > 1)
    links.make_link = net::open_mpi_links(options.rank, options.size);
  const net::ProgressEngine::Settings settings{.timeout = options.timeout,
                                               .interrupt = options.interrupt,
                                               .on_peer_failure = mark_as_victim,
                                               .key = options.rendezvous->key(),
                                               .ports = links.ports,
                                               .start_timeout = options.start_timeout,
                                               .shared_memory = shared_memory,
                                               .servers = options.servers,
                                               .tls = options.tls};
  const std::shared_ptr<net::ProgressEngine> engine(new net::ProgressEngine(net::connect_peers(links), settings),
                                                    destroy);
  std::vector<int> members(options.size);
  std::iota(members.begin(), members.end(), 0);
  return Group(std::make_shared<Communicator>(engine, std::move(members), 0, options.role, options.algorithm));
}

Group connect_alone(GroupOptions options) {
  options.rank = 0;
  options.size = 1;
  options.servers.clear();
  options.rendezvous = make_tcp_rendezvous(options);
  return connect_generation(options, 0, {});
}

Group init(const GroupOptions& options) {
  if (options.size < 1 || options.size > kMaxRanks || options.rank < 0 || options.rank >= options.size) {
    fail("rank ", options.rank, " of ", options.size, " is impossible; a job has 1 to ", kMaxRanks, " ranks, from 0");
  }
  if (options.transport == Transport::mpi && (options.tls || options.is_elastic()))
    fail("the MPI transport has no ", options.tls ? "TLS" : "elastic mode",
         "; turn that off, or use another transport");
  if (options.joins && options.store.empty()) fail("COVEY_JOINS is set but COVEY_STORE is not");
  GroupOptions named = options;
  if (named.host.empty()) named.host = net::host_name();
  try {
    if (!named.rendezvous && !named.joins) named.rendezvous = choose_rendezvous(named);
    Group group = named.joins ? connect_alone(named) : connect_generation(named, 0, named.interrupt);
    if (named.rendezvous) named.key = std::exchange(named.rendezvous, {})->key();
    group.communicator()->job = std::move(named);
    return group;
  } catch (const PeerError&) {
    mark_as_victim();
    throw;
  }
}

}  // namespace covey
