#pragma once

#include "cluster/client.h"
#include "cluster/output.h"
#include "record/html.h"

namespace covey::cluster {

/// Draws a cluster as one HTML page, which asks for its own body again every few seconds.
class Dashboard {
 public:
  /// `client` must outlive it. Links within the page carry `token`.
  Dashboard(const ClusterClient& client, std::string token) : client_(client), token_(std::move(token)) {}

  /// `job` is the id of the job to show in full. If it is empty, that is the latest one that runs.
  std::string body(const std::string& job);
  /// Only a script that has `nonce` may run.
  std::string page(const std::string& job, const std::string& nonce);

 private:
  [[nodiscard]] record::Row row_of(const Job& job) const;
  std::string list_jobs(std::span<const Job> jobs);
  std::string show_output(const Job& job);

  const ClusterClient& client_;
  std::string token_;
  std::mutex mutex_;
  std::map<std::string, record::Row> ended_rows_;  // A journal is long to read, and an ended job's stays as it is.
  std::string followed_;
  OutputReader reader_;
  std::deque<Line> last_lines_;
};

}  // namespace covey::cluster
