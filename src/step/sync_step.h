#pragma once

#include "step/buffers.h"
#include "step/loop_checks.h"
#include "step/owners.h"
#include "step/report_table.h"
#include "step/step_log.h"
#include "strategy/resumable.h"
#include "tuning/balancer.h"
#include "tuning/tuner.h"

namespace covey {

/// Synchronous data parallel training, in which all workers step together. `Owners` do the summing and updating.
///
/// A step is: send gradients (during the backward pass), swap reports, update and publish the owned pieces, and
/// wait for the others' pieces. The swap of reports is the commit point: no weight or state changes before it.
class SyncStep final : public Resumable, private ModelLayout {
 public:
  using MakeOwners = std::function<std::unique_ptr<Owners>(Worker& worker, LocalGradients& gradients)>;

  /// Collective. Without `make_owners`, the owners are those of make_host_owners().
  SyncStep(const Group& group, const ModelDescription& model, Configuration config, const MakeOwners& make_owners = {});

  Parts parts() override;
  [[nodiscard]] Status status() const override { return {steps_, std::ranges::any_of(reports_, &Report::stop)}; }

  void set_samples(double samples) override;
  std::vector<PassReport> weigh_pass(const PassReport& own) override;
  void set_batch(double rows, double total, Sampler* sampler) override;
  void set_rules(std::vector<Rule> rules) override;
  void move_buffers(std::span<const std::span<std::byte>> places) override { buffers_.move(places); }

  void reduce_gradients() override;
  StepResult step() override { return negotiate(Intent::step).value_or(StepResult{}); }
  std::optional<StepResult> stand_in() override { return negotiate(Intent::finish); }
  void retire() override;

  OptimizerState& optimizer_state() override;
  void save(const std::filesystem::path& folder, TrainingState state) override;
  std::string load(const std::filesystem::path& folder, TrainingState state) override;

  void write(const std::filesystem::path& folder, TrainingState state) override;
  void resume(const CarriedState& /*state*/, std::int64_t steps) override { resume_from(steps); }
  [[nodiscard]] StepResult outcome() const override { return outcome_; }

  /// These two let another strategy save and load on this one's behalf.
  void prepare(TrainingState& state);
  void resume_from(std::int64_t steps);

  /// These two implement the methods of `Accelerator` for owners on a GPU.
  bool run_ahead();
  bool was_skipped() { return hear_of_skip(), was_skipped_; }

 private:
  [[nodiscard]] PlanSummary plan(const plan::WhatIf& what_if) const override;
  StepResult step_split_layers() override;
  [[nodiscard]] bool overlaps_forward() const override { return config_.overlap_forward; }
  void wait_for_weights(std::optional<std::size_t> parameter) override;

  std::optional<StepResult> negotiate(Intent intent, const PassReport& next = {});
  void swap_reports(Intent intent, const PassReport& next, bool hashes);
  [[nodiscard]] Contributions contributions(bool reduced) const;
  Contributions weigh_own_gradients();
  Contributions reduced_contributions();
  Contributions from_one(int rank);
  void serve_reduce();
  void publish_gradients(const Contributions& from);
  StepResult serve_step(bool reduced);
  StepResult apply(bool reduced);
  bool tune(bool reduced);
  void agree_on_rules();
  void hear_of_skip();

  Group group_;
  std::shared_ptr<Communicator> communicator_;
  Configuration config_;
  bool balances_;
  Worker worker_;
  const Arena& arena_;
  LocalGradients gradients_;
  WholeLayers whole_layers_;
  SplitLayers split_layers_;
  std::unique_ptr<Owners> owners_;
  std::vector<Rule> rules_;
  Tuner tuner_;
  Pipeline pipeline_;
  Balancer balancer_;
  Buffers buffers_;
  Habits habits_;
  Requests requests_;
  LoopChecks checks_;
  StepLog log_;
  ReportTable table_;
  const std::vector<Report>& reports_ = table_.reports;

  std::uint32_t rules_hash_ = 0;
  std::uint64_t edits_hash_ = 0;
  std::int64_t steps_ = 0;
  StepResult outcome_;
  bool was_skipped_ = false;
  bool looked_ = false;
  bool has_weighed_a_pass_ = false;
  bool retired_ = false;
  bool standing_in_ = false;
  std::vector<double> weights_;  // These two are by rank.
  std::vector<double> samples_;
};

/// Collective. The owners are the workers themselves, or servers if the strategy has them.
std::unique_ptr<Owners> make_host_owners(Worker& worker, const LocalGradients& gradients, const ModelDescription& model,
                                         const Configuration& config);

}  // namespace covey
