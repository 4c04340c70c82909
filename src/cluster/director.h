#pragma once

#include <set>

#include "cluster/client.h"
#include "cluster/scheduler.h"

namespace covey::cluster {

/// The cluster's leader. Whichever agent holds the lease gathers the facts, and writes what the scheduler decides.
/// Every write is a compare-and-swap, so two leaders that overlap for a moment do no harm.
class Director {
 public:
  /// `renewal` is how often agents renew their leases, in seconds.
  Director(const ClusterClient& client, std::string life, double renewal)
      : client_(client), life_(std::move(life)), renewal_(renewal) {}

  /// Takes the lease if it is free, or renews it. Returns whether this agent has it.
  bool hold_lease();
  void give_up_lease();
  /// `ended` are jobs that this agent has seen end, whose records nobody may bring back.
  void direct(const std::set<std::string>& ended);
  /// Gives agents time to renew their leases, which may have expired only because the store was down or slow.
  void distrust_absence() { trusts_after_ = Deadline(renewal_ + 2); }

 private:
  struct Partitions {
    std::optional<store::ignite::Cache> cache;  // Kept, since it knows which of the nodes answers.
    std::vector<store::ignite::Holder> holders;
    std::string problem;
    Deadline next_look{0};
  };

  Facts facts_of(const Job& job, const store::Listing& live);
  void tell_tasks(const Job& job, const store::Listing& live) const;
  void retire(Job job, const store::Listing& live) const;

  const ClusterClient& client_;
  std::string life_;
  double renewal_;
  bool leads_ = false;
  Deadline next_lease_{0};
  Deadline trusts_after_{0};
  std::map<std::string, Partitions> caches_;
};

}  // namespace covey::cluster
