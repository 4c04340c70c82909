#pragma once

#include <algorithm>
#include <functional>
#include <thread>

#include "base/elements.h"

namespace covey {

/// Starts a thread that takes no signals, so that they reach the program's own threads.
std::thread start_background_thread(std::function<void()> body);

/// The part of in_parallel() that uses the process's pool of threads.
void run_in_pool(std::size_t threads, std::size_t count, const std::function<void(std::size_t, std::size_t)>& body);

/// Calls `body(thread, index)` for every index below `count`, on up to `threads` threads, this one among them.
/// `thread` is below `threads`. If `body` throws, the first exception is thrown here once all threads have stopped.
template <class Body>
void in_parallel(std::size_t threads, std::size_t count, Body body) {
  if (threads > 1 && count > 1) return run_in_pool(std::min(threads, count), count, std::ref(body));
  for (std::size_t index = 0; index < count; ++index) body(0, index);
}

/// A pass over this much memory takes about as long as it takes to wake a thread.
constexpr std::size_t kParallelBytes = 128 * kKiB;

/// How many of `threads` are worth using for a pass over `bytes`.
constexpr std::size_t threads_for(std::size_t bytes, std::size_t threads) {
  return std::clamp<std::size_t>(bytes / kParallelBytes, 1, threads);
}

/// Calls `body(first, length)` in parallel for the blocks of `block` items that make up `count` items.
template <class Body>
void in_blocks(std::size_t threads, std::size_t count, std::size_t block, Body body) {
  in_parallel(threads, ceil_div(count, block),
              [&](std::size_t, std::size_t index) { body(index * block, std::min(block, count - index * block)); });
}

}  // namespace covey
