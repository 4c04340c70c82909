#include "net/memory_pools.h"

#include <malloc.h>
#include <sys/stat.h>

#include <fstream>
#include <limits>
#include <map>

#include "base/bytes.h"
#include "base/control_groups.h"
#include "base/digest.h"
#include "base/elements.h"
#include "base/environment.h"
#include "base/text.h"

namespace covey::net {

std::vector<MemoryPool> memory_pools() {
  std::string boot;  // Containers share their host's boot id.
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  const std::uint64_t host = mix(1, checksum(boot));
  std::vector<MemoryPool> pools;
  std::ifstream facts("/proc/meminfo");
  for (std::string word; facts >> word;) {
    if (double kib = 0; word == "MemAvailable:" && facts >> kib) pools.push_back({host, kib * kKiB, true});
  }
  // A group has another path in each container, but one inode.
  for (const auto& [bytes, folder] : control_groups::memory_limits()) {
    if (struct stat status{}; stat(folder.c_str(), &status) == 0)
      pools.push_back({mix(mix(host, status.st_dev), status.st_ino), bytes});
  }
  return pools;
}

double share_of_memory(std::span<const MemoryPool> pools, std::span<const std::uint64_t> users, double held) {
  double least = std::numeric_limits<double>::max();
  for (const MemoryPool& pool : pools) {
    const double share = pool.bytes / std::max<double>(1, std::ranges::count(users, pool.id));
    least = std::min(least, share + (pool.is_free ? held : 0));
  }
  if (const auto text = get_variable("COVEY_MEMORY")) {
    const auto mib = parse_number<double>(*text);
    if (!mib || !(*mib > 0)) fail("COVEY_MEMORY is '", *text, "'; it must be a number of MiB above 0");
    least = std::min(least, *mib * kMiB);
  }
  return least;
}

Residence Residence::now() {
  Residence own;
  const std::map<std::string, double*> fields = {
      {"VmRSS:", &own.all}, {"RssAnon:", &own.anonymous}, {"RssShmem:", &own.shared}, {"VmHWM:", &own.peak}};
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (double kib = 0; fields.contains(word) && status >> kib) *fields.at(word) = kib * kKiB;
  }
  return own;
}

void trim_heap() { malloc_trim(0); }

}  // namespace covey::net
