#pragma once

#include <deque>
#include <limits>

#include "covey/group.h"

namespace covey {

/// New weights that are still on their way from other hosts, in stages that follow the order of the parameters.
class Arrivals {
 public:
  /// The parameters from `first` on, up to the next stage's, are in place once `arrival` is done.
  void expect(std::size_t first, Work arrival) { stages_.push_back({first, std::move(arrival)}); }

  void wait_for(std::size_t parameter) {
    for (; !stages_.empty() && stages_.front().first <= parameter; stages_.pop_front()) stages_.front().arrival.wait();
  }
  void wait_for_all() { wait_for(std::numeric_limits<std::size_t>::max()); }

 private:
  struct Stage {
    std::size_t first;
    Work arrival;
  };

  std::deque<Stage> stages_;
};

}  // namespace covey
