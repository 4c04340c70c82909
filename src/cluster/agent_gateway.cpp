#include "cluster/agent_gateway.h"

#include <set>

#include "net/doors.h"

namespace covey::cluster {
namespace {

std::vector<std::string> endpoints_of(const Node& node, const Node& own, const std::string& store_host) {
  std::vector<std::string> hosts = {node.serves_store ? store_host : node.address};
  if (node.addresses == own.addresses) hosts.insert(hosts.begin(), net::kLoopback);
  hosts.insert(hosts.end(), node.addresses.begin(), node.addresses.end());
  std::vector<std::string> endpoints;
  if (!node.announced.empty()) endpoints.push_back(node.announced);
  for (const std::string& host : hosts) {
    const std::string endpoint = net::Endpoint{host, node.port}.text();
    if (!host.empty() && std::ranges::count(endpoints, endpoint) == 0) endpoints.push_back(endpoint);
  }
  return endpoints;
}

}  // namespace

std::string gateway_of_node(const std::string& id) { return net::gateway_address_of("node " + id); }

void AgentGateway::follow(const Node& own, std::span<const Job> jobs, std::vector<Node> nodes,
                          const std::string& store_host) {
  constexpr std::size_t kRelays = 3;
  std::set<std::string> wanted;
  for (const Job& job : jobs) {
    if (std::ranges::count(job.nodes, own.id) > 0) wanted.insert(job.nodes.begin(), job.nodes.end());
  }
  // Every agent reaches the embedded store's host, so that one can always relay.
  std::ranges::sort(nodes, {}, [](const Node& node) { return std::pair(!node.serves_store, node.id); });
  for (std::size_t index = 0; !wanted.empty() && index < std::min(nodes.size(), kRelays); ++index)
    wanted.insert(nodes[index].id);
  for (const Node& node : nodes) {
    if (node.port > 0) known_[node.id] = {gateway_of_node(node.id), node.name, endpoints_of(node, own, store_host)};
  }
  // A node that has left stays among the peers, so that its workers are found dead and not only silent.
  std::erase_if(known_, [&](const auto& entry) { return !wanted.contains(entry.first); });
  std::vector<net::Gateway::Peer> peers;
  peers.reserve(known_.size());
  for (const auto& [id, peer] : known_) peers.push_back(peer);
  gateway.set_peers(peers);
}

std::vector<std::string> AgentGateway::problems() const {
  constexpr std::size_t kMaxProblems = 16;
  std::vector<std::string> problems;
  for (const auto& [address, dialling] : gateway.diallings()) {
    if (!dialling.problem.empty() && problems.size() < kMaxProblems) problems.push_back(dialling.problem);
  }
  return problems;
}

}  // namespace covey::cluster
