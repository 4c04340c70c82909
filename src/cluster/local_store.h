#pragma once

#include "group/job_keys.h"
#include "group/roster.h"
#include "store/embedded.h"

namespace covey::cluster {

/// The store of an elastic job that has no cluster. It lives in the launcher's memory.
class LocalStore {
 public:
  /// `gateway` is the address of this host's, if there is one.
  LocalStore(const GroupOptions& settings, bool on_loopback, const std::string& gateway);

  [[nodiscard]] int port() const { return server_->port(); }
  /// Returns nothing until the job trains elastically.
  [[nodiscard]] std::optional<Roster> roster() const;
  [[nodiscard]] bool is_federated() const;
  /// Returns the workers whose leases hold, including those that a user started by hand.
  [[nodiscard]] std::vector<Candidate> living_workers() const;
  /// Clears the membership before the whole job restarts. The job's checkpoints stay.
  void forget_workers() const;
  void offer_servers(const std::vector<std::string>& servers) const;

 private:
  JobKeys keys_{GroupOptions().job};
  std::shared_ptr<store::Store> store_;
  std::unique_ptr<store::Server> server_;
};

}  // namespace covey::cluster
