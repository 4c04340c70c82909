#pragma once

#include <algorithm>
#include <cmath>

#include "pipeline/workload.h"
#include "plan/plan.h"

namespace covey::pipeline {

/// Returns into how many micro-batches each rank cuts its share of `rows`, which is 0 outside the pipeline of `rank`.
/// A micro-batch never mixes shares, since each may be padded to a length of its own.
inline std::vector<int> parts_of_shares(const Stages& stages, std::span<const std::int64_t> rows, int rank) {
  std::vector<double> own(rows.size());
  double total = 0;
  for (int other = 0; other < std::ssize(rows); ++other) {
    if (plan::pipeline_of(stages.pipelines, other) == plan::pipeline_of(stages.pipelines, rank))
      total += own[other] = static_cast<double>(rows[other]);
  }
  std::vector<int> parts(rows.size());
  std::ranges::transform(own, parts.begin(), [&](double count) {
    return count > 0 ? static_cast<int>(std::clamp(std::round(count * stages.micro_batches / total), 1.0, count)) : 0;
  });
  return parts;
}

}  // namespace covey::pipeline
