#include "cluster/host_usage.h"

#include <array>
#include <fstream>

namespace covey::cluster {
namespace {

double busy_seconds() {
  std::ifstream stat("/proc/stat");
  std::string name;
  stat >> name;
  std::array<double, 7> ticks{};
  for (double& count : ticks) stat >> count;
  const auto [user, nice, system, idle, waiting, interrupts, soft_interrupts] = ticks;
  return (user + nice + system + interrupts + soft_interrupts) / static_cast<double>(sysconf(_SC_CLK_TCK));
}

std::int64_t used_mib() {
  std::map<std::string, std::int64_t> kib;
  std::ifstream info("/proc/meminfo");
  for (std::string name, rest; info >> name && info >> kib[name] && std::getline(info, rest);) {
  }
  return (kib["MemTotal:"] - kib["MemAvailable:"]) / 1024;
}

}  // namespace

Usage UsageMeter::read() {
  last_.memory_mib = used_mib();
  if (read_at_ && seconds_since(*read_at_) < 1) return last_;  // The kernel counts in hundredths of a second.
  const double before = std::exchange(busy_seconds_, busy_seconds());
  if (read_at_) last_.cores = (busy_seconds_ - before) / seconds_since(*read_at_);
  read_at_ = Clock::now();
  return last_;
}

}  // namespace covey::cluster
