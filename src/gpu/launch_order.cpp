#include "gpu/launch_order.h"

#include <map>

namespace covey::gpu {

LaunchOrder& LaunchOrder::of(const Driver& driver) {
  static std::mutex mutex;
  static auto& all = *new std::map<const Driver*, LaunchOrder>;  // Like the drivers, they last as long as the process.
  const std::scoped_lock lock(mutex);
  return all[&driver];
}

void LaunchOrder::follow_last(const Gpu& gpu) {
  const std::scoped_lock lock(mutex_);
  if (last_ && last_user_ != &gpu) gpu.follow(Gpu::side, last_);
}

void LaunchOrder::set_last(const Gpu& gpu, Gpu::Mark done) {
  const std::scoped_lock lock(mutex_);
  last_user_ = &gpu;
  last_ = std::move(done);
}

}  // namespace covey::gpu
