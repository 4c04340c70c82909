#pragma once

#include <algorithm>
#include <chrono>
#include <ctime>

namespace covey {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline double seconds_since(Clock::time_point start) { return Seconds(Clock::now() - start).count(); }

/// Returns the CPU time of the calling thread. Only differences between two calls mean anything.
inline double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

class Deadline {
 public:
  explicit Deadline(double seconds)
      : end_(Clock::now() + std::chrono::duration_cast<Clock::duration>(Seconds(seconds))) {}

  [[nodiscard]] bool passed() const { return Clock::now() >= end_; }
  [[nodiscard]] double seconds_left() const { return std::max(0.0, -seconds_since(end_)); }
  /// This deadline, or `seconds` from now if that is sooner.
  [[nodiscard]] Deadline within(double seconds) const { return Deadline(std::min(seconds, seconds_left())); }

 private:
  Clock::time_point end_;
};

}  // namespace covey
