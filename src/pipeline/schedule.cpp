#include "pipeline/schedule.h"

#include <utility>

namespace covey::pipeline {

int next_task(std::span<const Task> ready, const Backlog& backlog, const Limits& limits) {
  if (backlog.deferred_bytes > limits.deferred_bytes) return kWeightGradient;
  const auto priority = [&](int index) { return std::pair(ready[index].kind, ready[index].micro_batch); };
  int best = kWait;
  for (int index = 0; index < std::ssize(ready); ++index) {
    if (ready[index].kind == Task::Kind::start && backlog.in_flight >= limits.in_flight) continue;
    if (best == kWait || priority(index) < priority(best)) best = index;
  }
  return best == kWait && backlog.deferred_bytes > 0 ? kWeightGradient : best;
}

}  // namespace covey::pipeline
