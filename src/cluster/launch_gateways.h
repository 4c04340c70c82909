#pragma once

#include <functional>

#include "cluster/host_session.h"
#include "cluster/launch_placement.h"
#include "covey/group.h"
#include "net/gateway.h"

namespace covey::cluster {

/// The gateways of a launch: one on each of its hosts, and one on the launcher's own.
class LaunchGateways {
 public:
  /// `job` and `placement` must outlive it.
  LaunchGateways(const Launch& job, const LaunchPlacement& placement, GroupOptions settings);

  /// Starts the gateways. A closed host shows only by a dial that times out, so other preparations go on meanwhile.
  void begin();
  /// Waits to learn who can dial whom. It ends the gateways again if the workers can do without.
  Routing survey(const net::Interrupt& interrupt);
  /// Keeps them alive, and restarts those whose hosts were lost. It never waits.
  void attend();
  void end() { hosts_.clear(); }

 private:
  struct Host {
    net::Gateway::Peer peer;
    std::string network_name;
    int members = 0;
    std::unique_ptr<HostSession> session;
    Clock::time_point heard;
    nlohmann::json facts;
    std::map<std::string, net::Gateway::Dialling> diallings;
  };
  using Pair = std::pair<const Host*, const Host*>;

  void start(const std::string& name, Host& host) const;
  void tell_peers();
  [[nodiscard]] std::vector<std::string> endpoints_of(const std::string& name, const Host& host) const;
  [[nodiscard]] std::vector<Pair> calls_needed() const;
  [[nodiscard]] bool has_few_ports() const;
  [[nodiscard]] Routing explain_routes() const;

  const Launch& job_;
  GroupOptions settings_;
  std::map<std::string, Host> hosts_;  // By their names for ssh.
  Deadline next_beat_{0};
};

}  // namespace covey::cluster
