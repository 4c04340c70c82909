#pragma once

#include "pipeline/simulation.h"
#include "tuning/tuner.h"

namespace covey::pipeline {

/// What an adapter has learned by running the caller's function on a few rows. Only `seconds` differs among the
/// workers.
struct Rehearsal {
  /// What the function did with one parameter.
  struct Use {
    double rows = 0;   ///< The rows that went through its layer, for each row of the batch.
    double calls = 0;  ///< How often its layer was called.
    double at = 0;     ///< When it was first used, as a fraction of the forward pass.
    bool is_trained = false;
    int feeds = -1;  ///< The core has seen this for itself.
  };

  std::vector<Unit> units;  ///< Their `seconds` are only in proportion, and they name every parameter that may move.
  std::vector<Use> uses;
  double rows = 1;  ///< The rows of the global batch.
  double row_bytes = 0;
  double rehearsed_rows = 1;
  double seconds = 0;         ///< This worker's time for a forward pass over the rehearsed rows.
  double seconds_of_one = 0;  ///< Its time for one row, or 0.
  bool couples_rows = false;
  std::string obstacle;  ///< Why few or none of the model's blocks can move, if that is so.
};

/// Chooses between a pipeline, one worker alone and data parallelism, and keeps that choice under review.
class StagePlanner {
 public:
  StagePlanner(Worker& worker, const LocalGradients& gradients, Tuner& tuner, const Configuration& config,
               const std::vector<Rule>& rules);

  /// Whether forward_backward() must rehearse, and call declines() and then plan().
  [[nodiscard]] bool awaits_rehearsal() const;
  /// Collective.
  void plan(const Rehearsal& rehearsal);
  /// Collective. Returns true if some worker gives a reason why the job must stay data parallel.
  bool declines(const std::string& reason);
  /// Collective, for a model whose weights have not been loaded yet. If a worker could not train all of it, this cuts
  /// it by its sizes or throws. Otherwise it leaves the choice to a rehearsal.
  void plan_for_memory(Rehearsal sizes);
  /// Collective. `work` and `rows` are this worker's, for one call. Returns true if there is a new plan.
  bool after_step(double work, double rows);

  /// Returns nothing while the job is data parallel.
  [[nodiscard]] const std::optional<Stages>& stages() const { return stages_; }
  /// Whether the model does not fit on every worker.
  [[nodiscard]] bool is_too_large() const { return is_too_large_; }
  /// Returns how loaders should divide each batch, or nothing if they should follow the workers' speeds.
  [[nodiscard]] std::vector<double> wanted_shares() const;
  /// Returns nothing if the plan in question is data parallel.
  [[nodiscard]] std::optional<PlanSummary> summary(const plan::WhatIf& what_if) const;
  [[nodiscard]] bool has_rehearsed() const { return has_decided_ && !is_too_large_ && !workload_.units.empty(); }

 private:
  struct Choice {
    std::optional<Stages> stages;
    double seconds = 0;
  };

  void describe(const Rehearsal& rehearsal, double held);
  void set_speeds(std::vector<double> speeds);
  void learn_speeds(std::span<const Monitor::Reading> readings);
  [[nodiscard]] plan::Profile data_parallel_profile(const Workload& workload) const;
  [[nodiscard]] double data_parallel_seconds(const Workload& workload) const;
  [[nodiscard]] Choice choose(const Workload& workload) const;
  [[nodiscard]] Choice choose(const Workload& workload, bool is_asked_for,
                              const std::function<double()>& data_parallel_seconds) const;
  [[nodiscard]] bool pays_to_move(const Choice& choice, double seconds_now) const;
  /// Collective. Returns rank 0's choice.
  [[nodiscard]] std::optional<Stages> agree_on(const std::function<std::optional<Stages>()>& choose) const;
  void adopt(std::optional<Stages> stages);
  [[nodiscard]] plan::Plan plan_of(const Workload& workload, const Stages& stages) const;
  [[nodiscard]] PlanSummary summarise(const Workload& workload, const Stages& stages) const;
  void log_stages(const Stages& stages) const;

  Worker& worker_;
  const LocalGradients& gradients_;
  Tuner& tuner_;
  const Configuration& config_;
  const std::vector<Rule>& rules_;
  bool is_asked_for_;
  bool has_decided_ = false;
  bool is_too_large_ = false;
  Workload workload_;
  std::vector<Rehearsal::Use> uses_;
  double product_rate_ = 1;
  std::optional<Stages> stages_;
  std::optional<Monitor> monitor_;
  double steps_ = 0;
  double probed_at_ = 0;  // The steps at the time when an idle worker's link was last measured.
};

}  // namespace covey::pipeline
