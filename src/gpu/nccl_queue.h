#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>

#include "group/communicator.h"

namespace covey::gpu {

/// Runs *errands*, which launch NCCL exchanges, in order on its own thread. Each waits until every rank has added it.
///
/// An exchange that one rank launched alone would block anything that waits for its whole GPU, as CUDA does to load a
/// kernel or free memory. If the other ranks were waiting for that rank meanwhile, the job would deadlock.
class NcclQueue {
 public:
  /// The queue counts its unfinished errands in `unfinished`.
  NcclQueue(const Group& group, std::atomic<int>& unfinished);
  NcclQueue(const NcclQueue&) = delete;
  NcclQueue& operator=(const NcclQueue&) = delete;
  ~NcclQueue();

  void add(std::function<void()> errand);
  /// Rethrows any exception that an errand has thrown.
  [[nodiscard]] bool is_idle();

 private:
  struct Errand {
    Communicator::Prepared meeting;
    std::function<void()> run;
  };

  void run();

  std::shared_ptr<Communicator> communicator_;  // It is private, so its calls need no order with other collectives.
  std::atomic<int>& unfinished_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Errand> errands_;
  std::exception_ptr failure_;
  bool is_over_ = false;
  std::thread thread_;
};

}  // namespace covey::gpu
