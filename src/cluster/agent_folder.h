#pragma once

#include <set>

#include "base/environment.h"
#include "cluster/records.h"
#include "net/fd.h"

namespace covey::cluster {

/// The folder in which an agent keeps its state. It is locked, so several agents on one host each take their own.
class AgentFolder {
 public:
  AgentFolder();

  /// The id is stored in the folder, so it survives a restart of the agent.
  [[nodiscard]] const std::string& id() const { return id_; }
  [[nodiscard]] std::filesystem::path folder_of(const std::string& job) const;

  /// The agent never runs these jobs again, even if someone with write access to Ignite replays an old record.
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

/// Returns this host's cores, memory and GPUs.
Resources resources_here();

}  // namespace covey::cluster
