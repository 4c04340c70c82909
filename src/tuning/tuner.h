#pragma once

#include "config/resolve.h"
#include "covey/plan.h"
#include "covey/sampler.h"
#include "worker/local_gradients.h"

namespace covey {

/// Collective. Returns the plan that a job starts with, before any step has been measured.
plan::Plan first_plan(const Group& group, const ModelDescription& description, const TrainingOptions& options);

/// Watches the first steps of a job and then has the planner choose, once.
class Tuner {
 public:
  /// The first step is not typical, and of the others the quickest counts.
  static constexpr int kWatchedSteps = 3;

  struct Step {
    std::span<const Report> reports;
    std::span<const Rule> rules;
    double update_seconds = 0;
    bool revealed = false;  ///< The global gradient was asked for.
    double batch = 0;       ///< The global batch's size, if it is divided by speed.
  };

  Tuner(Worker& worker, const LocalGradients& gradients, const Configuration& config);

  /// Collective. Returns true if it has just chosen a plan and rearranged the worker.
  bool after_step(const Step& step);
  [[nodiscard]] PlanSummary summary(const std::optional<Cluster>& what_if) const;

 private:
  struct Watched {
    double busy = 0;
    double samples = 0;
    std::vector<plan::Use> uses;
  };

  void gather_profile();
  [[nodiscard]] PlanSummary summary_as_run() const;
  [[nodiscard]] std::string choose_and_log() const;

  Worker& worker_;
  const LocalGradients& gradients_;
  bool plans_;
  int steps_ = 0;
  Watched quickest_;
  plan::Profile profile_;
};

}  // namespace covey
