#pragma once

#include <functional>

#include "plan/what_if.h"

namespace covey::plan {

/// The changes that the advice may name, beside a larger batch.
struct Remedies {
  std::vector<std::string> strategies;                            ///< These are exact.
  std::vector<std::pair<std::string, Compression>> compressions;  ///< By name, the mildest first.
  bool local_sgd = false;
  bool forward_backward = false;  ///< The prediction could not count a pipeline.
};

/// Returns a sentence that names the smallest change that would make the workers of `summary` pay, or pay clearly
/// better. `asked` is what led to that summary, and `predict` answers other such questions.
std::string advise(const PlanSummary& summary, const WhatIf& asked, const Remedies& remedies,
                   const std::function<PlanSummary(const WhatIf&)>& predict);

}  // namespace covey::plan
