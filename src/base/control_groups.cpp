#include "base/control_groups.h"

#include <cmath>
#include <fstream>

#include "base/text.h"

namespace covey::control_groups {
namespace {

namespace fs = std::filesystem;

// The folders of this process's group and of those above it. A container sees its own group at the top of the mount,
// whatever its path says, so some of them may not exist.
std::vector<fs::path> folders_of(const std::string& controller, const fs::path& root) {
  std::vector<fs::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  // A line is NUMBER:CONTROLLERS:PATH. Version 2 names no controllers, and a path may hold colons.
  for (std::string number, controllers, path;
       std::getline(groups, number, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    if (!controllers.empty() && std::ranges::count(split(controllers, ','), controller) == 0) continue;
    if (path.starts_with("/..")) continue;  // The process's group lies outside what the mount shows.
    folders.push_back(root / "sys/fs/cgroup" / (controllers.empty() ? "" : controller));
    for (const fs::path& name : fs::path(path).relative_path()) folders.push_back(folders.back() / name);
  }
  return folders;
}

}  // namespace

std::vector<MemoryLimit> memory_limits(const fs::path& root) {
  constexpr double kUnlimited = 0x1p62;  // Version 1 gives a number near 2^63, where version 2 says "max".
  std::vector<MemoryLimit> limits;
  for (const fs::path& folder : folders_of("memory", root)) {
    double least = kUnlimited;
    // Above memory.high a process lives on, but the kernel nearly stops it.
    for (const char* file : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      if (double bytes = 0; std::ifstream(folder / file) >> bytes) least = std::min(least, bytes);
    }
    if (least < kUnlimited) limits.push_back({least, folder});
  }
  return limits;
}

int cores_within_quota(int cores, const fs::path& root) {
  double least = cores;
  for (const fs::path& folder : folders_of("cpu", root)) {
    double quota = 0;
    double period = 0;
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
      std::ifstream(folder / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) least = std::min(least, quota / period);
  }
  return std::max(1, static_cast<int>(std::ceil(least)));
}

}  // namespace covey::control_groups
