#pragma once

#include "cluster/hosts.h"
#include "cluster/launcher.h"
#include "cluster/shepherd.h"

namespace covey::cluster {

/// Where the members of a launch run, and what each is told. They are numbered: the ranks, and then the servers.
class LaunchPlacement {
 public:
  /// `job` must outlive it.
  LaunchPlacement(const Launch& job, std::string key, double timeout);

  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] int members() const { return static_cast<int>(placements_.size()); }
  /// Empty for this one.
  [[nodiscard]] const std::string& host_of(int member) const { return placements_[member].host; }
  [[nodiscard]] bool is_all_here() const;
  /// Those that run ranks, each once.
  [[nodiscard]] std::vector<std::string> remote_hosts() const;
  [[nodiscard]] std::string address_of(int member) const;
  /// "0" or "server 1"; and the same for a sentence, with the host.
  [[nodiscard]] std::string label_of(int member) const;
  [[nodiscard]] std::string name_of(int member) const;

  /// A member that replaces another in a running job `joins`.
  [[nodiscard]] Assignment assignment_for(int member, bool joins) const;

  /// Learned as the job starts.
  std::string rendezvous_port;
  std::vector<std::string> servers;
  int store_port = 0;

 private:
  const Launch& job_;
  std::string key_;
  double timeout_;
  std::vector<Placement> placements_;
  int ranks_;
  std::string address_;
};

}  // namespace covey::cluster
