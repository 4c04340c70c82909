#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace covey::net {

/// Memory that processes share: what their host has free, or the limit of a control group.
struct MemoryPool {
  std::uint64_t id = 0;  ///< The same in all processes that draw on it.
  double bytes = 0;
  bool is_free = false;  ///< It leaves out what the processes hold already.
};

/// Returns every pool that this process takes memory from.
std::vector<MemoryPool> memory_pools();

/// How many bytes this process can have: the least of its shares of its pools, and of COVEY_MEMORY. A pool's id is in
/// `users` once for each process that draws on it. The result includes what the process has `held` so far.
double share_of_memory(std::span<const MemoryPool> pools, std::span<const std::uint64_t> users, double held = 0);

/// The bytes that this process has in memory.
struct Residence {
  static Residence now();

  double all = 0;
  double anonymous = 0;
  double shared = 0;
  double peak = 0;  ///< The most that `all` has ever been.
};

/// Hands the heap's free pages back to the kernel.
void trim_heap();

}  // namespace covey::net
