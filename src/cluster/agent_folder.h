#pragma once

#include <set>

#include "base/environment.h"
#include "cluster/records.h"
#include "net/fd.h"

namespace covey::cluster {

/// An agent's folder, which one agent at a time has. Several on one host each take the first that is free.
class AgentFolder {
 public:
  AgentFolder();

  /// Lasts as long as the folder does.
  [[nodiscard]] const std::string& id() const { return id_; }
  [[nodiscard]] std::filesystem::path folder_of(const std::string& job) const;

  /// Whoever can write to Ignite could put an old record back, but no agent that has seen a job end runs it again.
  [[nodiscard]] const std::set<std::string>& ended_jobs() const { return ended_; }
  void remember_as_ended(const std::string& job);

 private:
  std::filesystem::path path_;
  net::Fd lock_;
  std::string id_;
  std::set<std::string> ended_;
};

/// The GPUs that this process may use, as CUDA_VISIBLE_DEVICES would name them.
std::vector<std::string> visible_gpus(const Environment& environment = get_variable);

/// All that this host has.
Resources resources_here();

}  // namespace covey::cluster
