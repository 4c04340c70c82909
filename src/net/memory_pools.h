#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace covey::net {

/// Memory that processes share: what their host has free, or the limit of a control group.
struct MemoryPool {
  std::uint64_t id = 0;  ///< The same in all processes that draw on it.
  double bytes = 0;
};

/// Returns every pool that this process takes memory from.
std::vector<MemoryPool> memory_pools();

/// How many bytes this process can have: the least of its shares of its pools, and of COVEY_MEMORY. A pool's id is in
/// `users` once for each process that draws on it.
double share_of_memory(std::span<const MemoryPool> pools, std::span<const std::uint64_t> users);

}  // namespace covey::net
