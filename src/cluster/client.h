#pragma once

#include <filesystem>

#include "cluster/records.h"

namespace covey::cluster {

/// COVEY_HOME, or covey in the user's folder for state. It holds the key, the embedded store and the agents' folders.
std::filesystem::path home();

/// COVEY_KEY, COVEY_KEY_FILE, or the file `key` in home(); empty if there is none.
std::string find_cluster_key();
/// Writes that file, unless there is one.
void save_cluster_key(const std::string& key);
/// This file in home() holds the address of the cluster that this host has joined by invitation.
constexpr const char* kJoinedClusterFile = "cluster";
/// Returns COVEY_CLUSTER, or else the address in that file, or else an empty string.
std::string default_cluster();
/// Returns the cluster's key, and throws if there is none. With `create`, it makes the key file instead.
net::Secret cluster_secret(bool create);

/// A connection to a standing cluster. Both agents and the command line use it.
class ClusterClient {
 public:
  /// An empty `url` stands for default_cluster(), or else for the embedded store on this host.
  ClusterClient(const std::string& url, net::Secret secret);

  /// Throws if the key is not the cluster's. With `found`, it founds a cluster with this key in a store that has none.
  void check_key(bool found) const;

  [[nodiscard]] std::vector<Node> nodes() const;
  /// Returns the jobs, oldest first.
  [[nodiscard]] std::vector<Job> jobs(store::Table table) const;
  [[nodiscard]] std::optional<Job> job(const std::string& id) const;
  /// Finds a job by its id, by a unique prefix of its id, or by its name. Of several with that name, it takes the
  /// latest.
  [[nodiscard]] Job find(const std::string& word) const;

  /// Packs the folder, and returns the job's id.
  [[nodiscard]] std::string submit(const std::filesystem::path& folder, Request request) const;
  /// Submits a job that continues `earlier`, whose own files and results are in those folders, and returns its id.
  [[nodiscard]] std::string resume(const Job& earlier, const std::filesystem::path& source,
                                   const std::filesystem::path& results) const;
  /// Does nothing to a job that has ended. `edit` may run several times.
  void change(const std::string& id, const std::function<void(Job&)>& edit) const;
  /// ring() changes one small record, the bell. Agents poll that, and read the jobs only when it has changed.
  void ring() const;
  [[nodiscard]] store::Value bell() const;
  /// Removes a job that has ended, with its output and its results.
  void forget(const Job& job) const;

  [[nodiscard]] store::Store& store() const { return *store_; }
  [[nodiscard]] const std::string& url() const { return url_; }
  [[nodiscard]] const net::Secret& secret() const { return secret_; }

 private:
  [[nodiscard]] Job new_job(Request request) const;
  [[nodiscard]] store::Bundle pack(const std::filesystem::path& folder, const std::vector<std::string>& excluded) const;
  [[nodiscard]] std::string enqueue(const Job& job) const;

  std::string url_;
  net::Secret secret_;
  std::shared_ptr<store::Store> store_;
};

}  // namespace covey::cluster
