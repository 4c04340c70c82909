#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>

#include "group/communicator.h"

namespace covey::gpu {

/// Runs errands in order on a thread of its own, each once every rank has added its own.
///
/// An exchange that a rank began by itself would hold up whatever then waits for its whole GPU, as CUDA does by itself
/// to load a kernel or free memory, for as long as another rank is elsewhere; and that one may be waiting for it.
class NcclQueue {
 public:
  /// `unfinished` counts its errands.
  NcclQueue(const Group& group, std::atomic<int>& unfinished);
  NcclQueue(const NcclQueue&) = delete;
  NcclQueue& operator=(const NcclQueue&) = delete;
  ~NcclQueue();

  void add(std::function<void()> errand);
  /// Throws what an errand has thrown.
  [[nodiscard]] bool is_idle();

 private:
  struct Errand {
    Communicator::Prepared meeting;
    std::function<void()> run;
  };

  void run();

  std::shared_ptr<Communicator> communicator_;  // Of its own, so that its calls are in no order with others.
  std::atomic<int>& unfinished_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Errand> errands_;
  std::exception_ptr failure_;
  bool is_over_ = false;
  std::thread thread_;
};

}  // namespace covey::gpu
