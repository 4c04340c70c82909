#pragma once

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

namespace covey {

/// Calls `body(thread, index)` for every index below `count`, on up to `threads` threads, this one among them.
/// `body` must not throw.
template <class Body>
void in_parallel(std::size_t threads, std::size_t count, Body body) {
  std::atomic<std::size_t> next = 0;
  const auto work = [&](std::size_t thread) {
    for (std::size_t index = next++; index < count; index = next++) body(thread, index);
  };
  std::vector<std::jthread> helpers;
  for (std::size_t thread = 1; thread < std::min(threads, count); ++thread) helpers.emplace_back(work, thread);
  work(0);
}

}  // namespace covey
