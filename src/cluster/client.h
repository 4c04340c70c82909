#pragma once

#include <filesystem>

#include "cluster/records.h"

namespace covey::cluster {

/// COVEY_HOME, or covey in the user's folder for state. It holds the key, the embedded store and the agents' folders.
std::filesystem::path home();

/// COVEY_KEY, COVEY_KEY_FILE, or the file `key` in home(); empty if there is none.
std::string find_cluster_key();
/// That key, which there must be. With `create`, the file is made if need be.
net::Secret cluster_secret(bool create);

/// A way into a standing cluster, for its agents and its users alike.
class ClusterClient {
 public:
  /// An empty `url` stands for COVEY_CLUSTER, or else for the embedded store on this host.
  ClusterClient(const std::string& url, net::Secret secret);

  /// Refuses a key that is not the cluster's. With `found`, a store that has no cluster yet gets this one.
  void check_key(bool found) const;

  [[nodiscard]] std::vector<Node> nodes() const;
  /// The oldest first.
  [[nodiscard]] std::vector<Job> jobs(store::Table table) const;
  [[nodiscard]] std::optional<Job> job(const std::string& id) const;
  /// By its id, a unique beginning of that, or the name of the latest such job.
  [[nodiscard]] Job find(const std::string& word) const;

  /// Packs the folder, and returns the job's id.
  [[nodiscard]] std::string submit(const std::filesystem::path& folder, Request request) const;
  /// Does nothing to a job that has ended. `edit` may run several times.
  void change(const std::string& id, const std::function<void(Job&)>& edit) const;
  /// Agents poll one small record, and look at the jobs when it changes.
  void ring() const;
  [[nodiscard]] store::Value bell() const;
  /// Removes a job that has ended, with its output and its results.
  void forget(const Job& job) const;

  [[nodiscard]] store::Store& store() const { return *store_; }
  [[nodiscard]] const std::string& url() const { return url_; }
  [[nodiscard]] const net::Secret& secret() const { return secret_; }

 private:
  std::string url_;
  net::Secret secret_;
  std::shared_ptr<store::Store> store_;
};

}  // namespace covey::cluster
