#pragma once

#include <condition_variable>
#include <deque>
#include <set>

#include "gpu/launch_order.h"
#include "group/communicator.h"

namespace covey::gpu {

/// NCCL between the ranks of a group, on Covey's side stream of each GPU.
///
/// NCCL's kernels wait for ever, and so would a framework whose stream follows them. So a thread watches: when the
/// job fails it ends them, and when they fail or stall it fails the job.
class Fabric {
 public:
  /// `connected` comes from connect_nccl().
  Fabric(const Group& group, Gpu& gpu, void* connected);
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  ~Fabric();

  /// Every rank makes the same calls at about the same time, and lists what passes between two ranks in the same order.
  void exchange(std::span<const Transfer> transfers);
  /// Waits for the side lane.
  void finish();

 private:
  struct Pending {
    Gpu::Mark mark;
    std::set<int> peers;
  };

  void launch(std::span<const Transfer> transfers);
  void drop_finished();
  void count_progress();
  void watch();
  [[nodiscard]] std::string find_trouble();

  std::shared_ptr<Communicator> communicator_;
  Gpu& gpu_;
  LaunchOrder& order_;
  std::mutex mutex_;
  std::condition_variable ended_;
  void* fabric_;
  bool is_over_ = false;
  bool is_in_call_ = false;
  std::deque<Pending> pending_;
  Clock::time_point progressed_;
  std::thread counter_;  // It is a second thread, since a query can block until watch() has aborted a kernel.
  std::thread watcher_;
};

}  // namespace covey::gpu
