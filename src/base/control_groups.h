#pragma once

#include <filesystem>
#include <vector>

/// What Docker, Kubernetes, Slurm and systemd allow this process, in either version of Linux's control groups. A limit
/// on any group above its own counts too. `root` stands for "/".
namespace covey::control_groups {

struct MemoryLimit {
  double bytes = 0;
  std::filesystem::path folder;  ///< The group's folder. All processes in the group share the limit.
};

/// Returns the limits, with that of the outermost group first.
std::vector<MemoryLimit> memory_limits(const std::filesystem::path& root = "/");

/// Returns how many of `cores` the CPU quota can keep busy, at least one. The kernel throttles any more threads.
int cores_within_quota(int cores, const std::filesystem::path& root = "/");

}  // namespace covey::control_groups
