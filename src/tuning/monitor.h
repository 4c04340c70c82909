#pragma once

#include <optional>
#include <vector>

#include "covey/group.h"

namespace covey {

/// Keeps timing a job under its plan, and says when that plan deserves a review. All its methods are collective, and
/// give every worker the same answer.
class Monitor {
 public:
  /// One worker's part in a step.
  struct Reading {
    double work = 0;    ///< Seconds of computing.
    double waited = 0;  ///< Seconds of waiting for other workers.
    double rows = 0;
  };

  explicit Monitor(Group group);

  /// Adds a step. Returns every worker's medians over the last steps if the plan is new, if some worker's times have
  /// changed since the last review, or if `longest_seconds` have passed since then. end_review() must follow.
  std::optional<std::vector<Reading>> add(double work, double rows, double longest_seconds);
  /// The time that the review took sets a pause, so that reviews cost the job little.
  void end_review(bool has_new_plan);

  /// Returns how long a step takes, apart from the update and from what the loop does between steps.
  static double seconds_of(std::span<const Reading> readings);

 private:
  [[nodiscard]] bool has_changed(std::span<const Reading> readings) const;

  Group group_;
  std::vector<Reading> window_;
  std::size_t window_size_ = 0;
  bool skips_a_step_ = true;
  std::vector<Reading> reviewed_;
  double waited_;
  double since_review_ = 0;
  double pause_ = 0;
  double review_began_ = 0;
};

}  // namespace covey
