#pragma once

#include "cluster/hosts.h"
#include "cluster/launch.h"
#include "cluster/shepherd.h"

namespace covey::cluster {

/// How the members of a launch reach each other.
struct Routing {
  bool uses_gateways = false;
  bool has_few_ports = false;    ///< COVEY_PORTS has too few for the members' own listeners.
  bool has_closed_host = false;  ///< Some host cannot dial another.
  bool is_broken = false;        ///< Some two hosts cannot connect at all.
};

/// Says where each member of a launch runs, and what it is told. The ranks are numbered first, and then the servers.
class LaunchPlacement {
 public:
  /// `job` must outlive it.
  LaunchPlacement(const Launch& job, std::string key, double timeout);

  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] int members() const { return static_cast<int>(placements_.size()); }
  /// Returns an empty string for the launcher's own host.
  [[nodiscard]] const std::string& host_of(int member) const { return placements_[member].host; }
  [[nodiscard]] bool is_all_here() const;
  /// Returns the remote hosts that run ranks, each once.
  [[nodiscard]] std::vector<std::string> remote_hosts() const;
  /// Returns the name at which Covey's other members call this one.
  [[nodiscard]] std::string address_of(int member) const;
  [[nodiscard]] std::string gateway_of(const std::string& host) const;
  /// A label is "0" or "server 1". A name is for use in a sentence, and includes the host.
  [[nodiscard]] std::string label_of(int member) const;
  [[nodiscard]] std::string name_of(int member) const;

  /// A member that replaces another in a running job `joins`.
  [[nodiscard]] Assignment assignment_for(int member, bool joins) const;

  /// The launcher fills these in as the job starts.
  std::string rendezvous_port;
  std::vector<std::string> servers;
  int store_port = 0;
  Routing routing;
  std::map<std::string, std::string> pythons;  ///< By host.

 private:
  [[nodiscard]] std::string network_name_of(int member) const;
  void route(int member, Assignment& assignment) const;

  const Launch& job_;
  std::string key_;
  std::string id_;
  double timeout_;
  std::vector<Placement> placements_;
  int ranks_;
  std::string address_;
};

}  // namespace covey::cluster
