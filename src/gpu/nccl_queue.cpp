#include "gpu/nccl_queue.h"

#include <numeric>

#include "base/parallel.h"

namespace covey::gpu {

NcclQueue::NcclQueue(const Group& group, std::atomic<int>& unfinished) : unfinished_(unfinished) {
  std::vector<int> ranks(group.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  communicator_ = group.communicator()->subgroup(ranks);
  thread_ = start_background_thread([this] { run(); });
}

NcclQueue::~NcclQueue() {
  if (communicator_->engine().is_forked_copy()) {
    thread_.detach();
    return;
  }
  {
    const std::scoped_lock lock(mutex_);
    is_over_ = true;
  }
  changed_.notify_one();
  thread_.join();
  unfinished_ -= static_cast<int>(errands_.size());
}

void NcclQueue::add(std::function<void()> errand) {
  const Communicator::Prepared meeting = communicator_->barrier();
  communicator_->engine().start(meeting);
  const std::scoped_lock lock(mutex_);
  errands_.push_back({meeting, std::move(errand)});
  ++unfinished_;
  changed_.notify_one();
}

bool NcclQueue::is_idle() {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  return errands_.empty();
}

// It polls, since a wait in the engine would count as this worker's own.
void NcclQueue::run() {
  constexpr double kShortestPause = 50e-6;
  constexpr double kPauseInAWait = 0.02;
  std::unique_lock lock(mutex_);
  try {
    for (auto since = Clock::now(); !is_over_;) {
      if (errands_.empty()) {
        changed_.wait(lock);
        since = Clock::now();
      } else if (!communicator_->engine().is_done(*errands_.front().meeting)) {
        changed_.wait_for(lock, Seconds(std::clamp(kPauseInAWait * seconds_since(since), kShortestPause, 0.01)));
      } else {
        auto errand = std::move(errands_.front().run);
        lock.unlock();
        std::exchange(errand, {})();
        lock.lock();
        errands_.pop_front();
        --unfinished_;
        since = Clock::now();
      }
    }
  } catch (...) {
    if (!lock) lock.lock();
    failure_ = std::current_exception();
  }
}

}  // namespace covey::gpu
