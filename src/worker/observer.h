#pragma once

#include "net/progress_engine.h"
#include "plan/profile.h"

namespace covey {

/// Times this worker's own work between two steps, without its waits for others. While it `watches`, it also notes what
/// the passes do with each parameter.
class Observer {
 public:
  Observer(net::ProgressEngine& engine, std::size_t parameters) : engine_(engine), uses_(parameters) { begin_step(); }

  void begin_step() {
    began_ = Clock::now();
    waited_ = engine_.seconds_waited();
    if (watches) std::ranges::fill(uses_, plan::Use{});
  }
  [[nodiscard]] double busy_seconds() const {
    return std::max(1e-9, seconds_since(began_) - (engine_.seconds_waited() - waited_));
  }

  void saw_input(std::size_t parameter) {
    if (watches) uses_.at(parameter).input_at = busy_seconds();
  }
  void saw_gradient(std::size_t parameter) {
    if (watches) uses_.at(parameter).gradient_at = busy_seconds();
  }
  /// Unlike in a profile, these times are in seconds, and the counts are this worker's alone.
  plan::Use& use(std::size_t parameter) { return uses_.at(parameter); }
  [[nodiscard]] const std::vector<plan::Use>& uses() const { return uses_; }

  bool watches = false;

 private:
  net::ProgressEngine& engine_;
  std::vector<plan::Use> uses_;
  Clock::time_point began_;
  double waited_ = 0;
};

}  // namespace covey
