#pragma once

#include "config/resolve.h"
#include "plan/advice.h"
#include "worker/worker.h"

namespace covey {

/// Returns the options of the job with those changes. It refuses what cannot be predicted, or cannot run.
TrainingOptions options_after(const PlanChanges& changes, const Configuration& config);

/// Predicts the data-parallel job that `profile` describes, with the changes of `what_if`.
PlanSummary predict_data_parallel(const Worker& worker, const Configuration& config, plan::Profile profile,
                                  const plan::WhatIf& what_if);

/// Returns the further changes that a job with these `changes` could run with.
plan::Remedies remedies_for(const Worker& worker, const Configuration& config, const PlanChanges& changes);

}  // namespace covey
