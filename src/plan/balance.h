#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

namespace covey::plan {

/// Finds the shares of a batch with which all workers finish together. It reacts to a large difference within a few
/// steps, to a small one after more, and to noise not at all. It is deterministic, so all workers get the same answers.
class Balance {
 public:
  /// Takes each rank's seconds per row in one step. Returns new shares if they clearly beat `shares`.
  std::optional<std::vector<double>> observe(std::vector<double> seconds_per_row, std::span<const double> shares,
                                             std::int64_t batch);

 private:
  std::deque<std::vector<double>> steps_;
};

}  // namespace covey::plan
