#pragma once

#include <string>

#include "base/time.h"

namespace covey::trainer {

/// Rank 0's words to the user: lasting lines on standard output, and one live line on standard error.
class Progress {
 public:
  explicit Progress(bool speaks) : speaks_(speaks) {}

  void set_speaks(bool speaks) { speaks_ = speaks; }
  void say(const std::string& line);
  /// `done` and `total` count the steps of the whole run.
  void step(const std::string& epoch, std::int64_t done, std::int64_t total, double loss, double samples);

 private:
  bool speaks_;
  bool line_is_open_ = false;
  Clock::time_point shown_ = Clock::now();
  double steps_since_ = 0;
  double samples_since_ = 0;
  double seconds_per_step_ = 0;
};

/// With so many digits after the point.
std::string fixed(double value, int digits);

}  // namespace covey::trainer
