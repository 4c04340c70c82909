#pragma once

#include <functional>
#include <string>

#include "base/time.h"
#include "covey/training.h"

namespace covey::trainer {

/// Prints rank 0's progress: permanent lines on standard output, and one live line on standard error.
class Progress {
 public:
  explicit Progress(bool speaks) : speaks_(speaks) {}

  void set_speaks(bool speaks) { speaks_ = speaks; }
  void say(const std::string& line);
  /// `done` and `total` count the steps of the whole run. `pace` is called when a line is due.
  void step(const std::string& epoch, std::int64_t done, std::int64_t total, double loss, double samples,
            const std::function<Pace()>& pace);

 private:
  void start_counting();
  bool speaks_;
  bool line_is_open_ = false;
  Clock::time_point shown_ = Clock::now();
  Clock::time_point counted_from_ = shown_;
  double steps_since_ = 0;
  double samples_since_ = 0;
  double seconds_per_step_ = 0;
};

}  // namespace covey::trainer
