#pragma once

#include <filesystem>
#include <vector>

/// What Docker, Kubernetes, Slurm and systemd allow this process, in either version of Linux's control groups. A limit
/// on any group above its own counts too. `root` stands for "/".
namespace covey::control_groups {

struct MemoryLimit {
  double bytes = 0;
  std::filesystem::path folder;  ///< Of the group, all of whose processes share those bytes.
};

/// The outermost first.
std::vector<MemoryLimit> memory_limits(const std::filesystem::path& root = "/");

/// How many of `cores` the CPU quota can keep busy: at least one. More threads than that are stopped in every period.
int cores_within_quota(int cores, const std::filesystem::path& root = "/");

}  // namespace covey::control_groups
