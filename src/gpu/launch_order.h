#pragma once

#include <atomic>
#include <mutex>

#include "gpu/gpu.h"

namespace covey::gpu {

/// Orders the launches of all fabrics on one GPU. NCCL can deadlock unless all ranks run the exchanges of their several
/// communicators in one order. Only the steps have such an order, so where fabrics share a GPU no gradient leaves
/// during a backward pass.
class LaunchOrder {
 public:
  static LaunchOrder& of(const Driver& driver);

  /// Makes the side lane wait for the last exchange, if another optimizer launched that.
  void follow_last(const Gpu& gpu);
  void set_last(const Gpu& gpu, Gpu::Mark done);

  std::atomic<int> fabrics = 0;
  std::atomic<int> unlaunched = 0;  ///< Exchanges that an `NcclQueue` holds, and may launch at any moment.

 private:
  std::mutex mutex_;
  const Gpu* last_user_ = nullptr;
  Gpu::Mark last_;
};

}  // namespace covey::gpu
