#pragma once

#include <span>

#include "cluster/records.h"
#include "net/gateway.h"

namespace covey::cluster {

/// The gateway address of the node with this id.
std::string gateway_of_node(const std::string& id);

/// An agent's gateway. It keeps lines only while the agent has jobs, to their nodes and to a few that can relay.
class AgentGateway {
 public:
  AgentGateway(const std::string& node, net::Secret secret) : gateway(gateway_of_node(node), std::move(secret)) {}

  /// `nodes` are all living ones. `store_host` is the embedded store's host, as this agent calls it.
  void follow(const Node& own, std::span<const Job> jobs, std::vector<Node> nodes, const std::string& store_host);
  /// Says, for each peer that this node cannot dial, where it has tried.
  [[nodiscard]] std::vector<std::string> problems() const;

  net::Gateway gateway;

 private:
  std::map<std::string, net::Gateway::Peer> known_;  // By the node's id.
};

}  // namespace covey::cluster
