#pragma once

#include <optional>

#include "record/history.h"

namespace covey::record {

/// How far a run has come. A figure is missing if the journal does not tell.
struct Standing {
  static Standing of(const History& run);

  std::int64_t step = 0;
  std::optional<double> loss;
  std::optional<double> seconds_per_step;
  std::optional<double> samples_per_second;
  std::optional<double> seconds_left;

  /// Each of these is "-" if its figure is missing.
  [[nodiscard]] std::string loss_text() const;
  [[nodiscard]] std::string speed_text() const;
  [[nodiscard]] std::string time_left_text() const;
};

}  // namespace covey::record
