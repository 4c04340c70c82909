#pragma once

#include <mutex>

#include "cluster/records.h"

namespace covey::cluster {

/// A job's files on one node, which all its tasks there run in. They stay through restarts of the job and of the agent.
class JobFolder {
 public:
  explicit JobFolder(std::filesystem::path path) : path_(std::move(path)) {}

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// Unpacks the job's bundle, unless that has been done already.
  void unpack(store::Store& store, const store::Bundle& bundle);
  struct Results {
    store::Bundle bundle;
    std::vector<std::string> links;  ///< A bundle cannot hold links. Each is listed as "NAME -> TARGET".
  };
  /// Packs the files that have been written since unpack().
  [[nodiscard]] Results pack_results(store::Store& store) const;
  void remove() const;

 private:
  [[nodiscard]] std::filesystem::path mark() const { return path_.string() + ".unpacked"; }

  std::filesystem::path path_;
  std::mutex mutex_;
};

}  // namespace covey::cluster
