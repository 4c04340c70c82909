#pragma once

#include "covey/plan.h"
#include "plan/plan.h"
#include "plan/profile.h"

/// Predictions for machines, batches and strategies that a job does not have.
namespace covey::plan {

struct WhatIf {
  std::optional<Cluster> cluster;  ///< Without it, the machines are the job's own.
  PlanChanges changes;

  [[nodiscard]] bool changes_anything() const {
    return cluster || changes.batch_size || !changes.strategy.empty() || changes.compression;
  }
};

/// Returns the profile of the same global batch on `cluster`, whose machines are like the fastest one measured.
Profile imagine(Profile profile, const Cluster& cluster);

/// Returns the profile of the same machines with a global batch of that many rows.
Profile with_batch_size(Profile profile, const Model& model, double rows);

/// Predicts local SGD, whose exchanges are spread over `local_steps` and travel while the workers train.
PlanSummary predict_local_sgd(const Model& model, const Profile& profile, std::int64_t local_steps);

}  // namespace covey::plan
