#pragma once

#include "group/job_keys.h"
#include "group/roster.h"
#include "store/embedded.h"

namespace covey::cluster {

/// The store of an elastic job that has no cluster. It lives in the launcher's memory.
class LocalStore {
 public:
  LocalStore(const GroupOptions& settings, const std::string& key, bool on_loopback);

  [[nodiscard]] int port() const { return server_->port(); }
  /// Nothing until the job trains elastically.
  [[nodiscard]] std::optional<Roster> roster() const;
  [[nodiscard]] bool is_federated() const;
  /// The workers whose leases hold, those that were added by hand too.
  [[nodiscard]] std::vector<Candidate> living_workers() const;
  /// Before the job starts again as a whole. Its checkpoints stay.
  void forget_workers() const;
  void offer_servers(const std::vector<std::string>& servers) const;

 private:
  JobKeys keys_{GroupOptions().job};
  std::shared_ptr<store::Store> store_;
  std::unique_ptr<store::Server> server_;
};

}  // namespace covey::cluster
