#pragma once

#include "cluster/records.h"

namespace covey::cluster {

/// Measures what all programs on this host use.
class UsageMeter {
 public:
  UsageMeter() { read(); }
  /// The cores are a mean since the last call, or over the last second or so if that was more recent.
  Usage read();

 private:
  double busy_seconds_ = 0;
  std::optional<Clock::time_point> read_at_;
  Usage last_;
};

}  // namespace covey::cluster
