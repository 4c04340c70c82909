#pragma once

#include "config/resolve.h"
#include "covey/plan.h"
#include "covey/sampler.h"
#include "plan/what_if.h"
#include "tuning/monitor.h"
#include "worker/local_gradients.h"

namespace covey {

/// Collective. Returns the plan that a job starts with, before any step has been measured.
plan::Plan first_plan(const Group& group, const ModelDescription& description, const TrainingOptions& options);

/// Plans data parallelism. It watches the first steps of a job and then has the planner choose. Between hosts it goes
/// on timing the steps, and plans again when the workers or links are not as the plan assumed.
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
  [[nodiscard]] PlanSummary summary(const plan::WhatIf& what_if) const;

  [[nodiscard]] bool has_measured() const { return !profile_.machines.empty(); }

  /// Returns what the planner may choose, with no measurements.
  [[nodiscard]] const plan::Profile& freedoms() const { return freedoms_; }
  /// While a pipeline runs the job, the tuner does nothing.
  void pause();
  /// Collective. Moves to the best plan for an estimated profile that splits nothing, and watches the next steps.
  void start_from(plan::Profile estimate, std::span<const Rule> rules);

 private:
  struct Watched {
    double busy = 0;
    double samples = 0;
    std::vector<plan::Use> uses;
  };

  void gather_profile();
  [[nodiscard]] plan::Machine measure_machine() const;
  void warn_of_memory(const plan::Plan& plan) const;
  [[nodiscard]] PlanSummary summary_as_run() const;
  void log_plan(const plan::Plan& plan) const;
  bool adopt(const std::function<plan::Plan()>& choose, std::span<const Rule> rules);
  bool review(const Step& step);

  Worker& worker_;
  const LocalGradients& gradients_;
  const Configuration& config_;
  bool plans_;
  int steps_ = 0;
  double peak_before_ = 0;  // The process's peak of memory after the first watched step.
  Watched quickest_;
  plan::Profile freedoms_;
  plan::Profile profile_;
  std::optional<Monitor> monitor_;
};

}  // namespace covey
