#pragma once

#include <optional>

#include "record/journal.h"

namespace covey::record {

/// Turns rank 0's steps into the points of the journal's curves. A point is a mean over the last hundredth of the run
/// so far, or over ten seconds, so the journal grows slowly.
class Curves {
 public:
  void restart_clock() { began_ = Clock::now(); }
  /// A step's samples count as such only if the loop has said how many it has.
  void count_samples() { counts_samples_ = true; }
  /// Returns false unless the name is one that a loop may log at every step.
  bool hold(std::string_view name, double value);
  /// Without a result, the worker has no more steps to take.
  void extend(Journal& journal, std::int64_t step, const std::optional<StepResult>& result);

 private:
  void extend_rate(Journal& journal, std::int64_t step, bool is_due);

  Clock::time_point began_ = Clock::now();
  std::int64_t steps_ = 0;
  double samples_ = 0;
  double losses_ = 0;
  double samples_with_loss_ = 0;
  bool counts_samples_ = false;
  std::optional<double> fraction_done_;
  std::optional<double> rate_;
  double previous_rate_ = 0;
  double highest_rate_ = 0;
  std::optional<std::pair<std::int64_t, double>> drawn_rate_;  // The last point.
};

}  // namespace covey::record
