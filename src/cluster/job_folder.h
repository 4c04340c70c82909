#pragma once

#include <mutex>

#include "cluster/journal_copy.h"

namespace covey::cluster {

/// A job's files on one node, which all its tasks there run in. They stay through restarts of the job and of the agent.
class JobFolder {
 public:
  JobFolder(std::filesystem::path path, const std::string& job, const std::string& node)
      : journal(job, node), path_(std::move(path)) {}

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// Where a run is recorded if the job names no folder for that. It is not among the results.
  [[nodiscard]] std::filesystem::path record() const { return path_.string() + ".record"; }
  /// Unpacks the job's bundles in their order, unless that has been done already.
  void unpack(store::Store& store, std::span<const store::Bundle> bundles);
  struct Results {
    store::Bundle bundle;
    std::vector<std::string> links;  ///< A bundle cannot hold links. Each is listed as "NAME -> TARGET".
  };
  /// Packs the files that have been written since unpack().
  [[nodiscard]] Results pack_results(store::Store& store) const;
  void remove() const;

  JournalCopy journal;

 private:
  [[nodiscard]] std::filesystem::path mark() const { return path_.string() + ".unpacked"; }

  std::filesystem::path path_;
  std::mutex mutex_;
};

}  // namespace covey::cluster
