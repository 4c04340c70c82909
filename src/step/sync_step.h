#pragma once

#include "elastic/replication.h"
#include "step/buffers.h"
#include "step/loop_checks.h"
#include "strategy/strategy.h"
#include "tuning/balancer.h"
#include "tuning/tuner.h"
#include "worker/local_gradients.h"

namespace covey {

/// Synchronous training. Under `allreduce`, and with a plan `auto` and `hybrid`, the workers themselves own the pieces;
/// under `reduction-server` and `parameter-server`, servers do.
///
/// A step is: offer gradients (during the backward pass), swap reports, update and publish the owned pieces, and
/// wait for the others' pieces. The swap of reports is the commit point: no weight or state changes before it.
class SyncStep final : public Strategy {
 public:
  /// With a `replication`, the owners only sum, and the commit point is its vote.
  SyncStep(const Group& group, const ModelDescription& model, TrainingOptions options,
           Replication* replication = nullptr);

  [[nodiscard]] const Arena& arena() const override { return arena_; }
  bool run_ahead() override;
  bool was_skipped() override { return hear_of_skip(), was_skipped_; }
  WholeLayers& whole_layers() override { return whole_layers_; }
  SplitLayers& split_layers() override { return split_layers_; }
  [[nodiscard]] PlanSummary plan(const std::optional<Cluster>& what_if) const override;
  void gradient_ready(std::size_t parameter, bool known_finite) override { gradients_.ready(parameter, known_finite); }
  void gradient_changed(std::size_t parameter) override { gradients_.changed(parameter); }
  void gradient_dropped(std::size_t parameter) override { gradients_.dropped(parameter); }
  [[nodiscard]] bool has_gradient(std::size_t parameter) const override { return gradients_.exists(parameter); }
  [[nodiscard]] bool gradient_is_in_arena(std::size_t parameter) const override {
    return gradients_.is_in_arena(parameter);
  }
  [[nodiscard]] bool gradient_has_factors(std::size_t parameter) const override {
    return gradients_.has_factors(parameter);
  }
  void hold_gradients(bool hold) override { gradients_.hold(hold); }
  void set_samples(double samples) override;
  void set_batch(double rows, double total, Sampler* sampler) override;
  [[nodiscard]] double pass_weight() const override;
  void set_loss(double loss) override { loss_ = loss; }
  void set_rules(std::vector<Rule> rules) override;
  void move_buffers(std::span<const std::span<std::byte>> places) override { buffers_.move(places); }
  void request_stop() override { stop_ = true; }
  [[nodiscard]] bool was_asked_to_stop() const override { return std::ranges::any_of(reports_, &Report::stop); }

  Habits* habits() override { return &habits_; }
  void reduce_gradients() override;
  [[nodiscard]] bool gradients_are_reduced() const override { return gradients_.reduced(); }
  StepResult step() override { return negotiate(Intent::step).value_or(StepResult{}); }
  StepResult step_split_layers() override;
  std::optional<StepResult> stand_in() override { return negotiate(Intent::finish); }
  void retire() override;
  void wait_for_weights(std::optional<std::size_t> parameter) override;

  [[nodiscard]] std::int64_t steps() const override { return steps_; }
  OptimizerState& optimizer_state() override;
  void save(const std::filesystem::path& folder, TrainingState state) override;
  std::string load(const std::filesystem::path& folder, TrainingState state) override;

  /// For a strategy that saves and loads on this one's behalf.
  void prepare(TrainingState& state);
  void resume_from(const TrainingState& loaded);
  /// Of the last step that came as far as its update.
  [[nodiscard]] const StepResult& outcome() const { return outcome_; }

 private:
  std::optional<StepResult> negotiate(Intent intent, double next_samples = 0);
  void swap_reports(Intent intent, double next_samples, bool hashes);
  [[nodiscard]] Contributions contributions(bool reduced) const;
  Contributions reduced_contributions();
  Contributions from_one(int rank);
  void serve_reduce();
  void publish_gradients(const Contributions& from);
  StepResult serve_step(bool reduced);
  StepResult apply(bool reduced);
  void commit_compression_errors();
  void agree_on_rules();
  bool log_exceptions(bool reduced);
  void log_exception(std::int64_t step, const std::string& note);
  void hear_of_skip();

  Group group_;
  std::shared_ptr<Communicator> communicator_;
  TrainingOptions options_;
  bool warn_of_batch_norm_;
  bool balances_;
  Worker worker_;
  const Arena& arena_;
  LocalGradients gradients_;
  WholeLayers whole_layers_;
  SplitLayers split_layers_;
  std::unique_ptr<Owners> owners_;
  Tuner tuner_;
  Balancer balancer_;
  Buffers buffers_;
  Habits habits_;
  LoopChecks checks_;

  std::vector<Rule> rules_;
  std::uint32_t rules_hash_ = 0;
  std::uint64_t edits_hash_ = 0;
  std::int64_t steps_ = 0;
  StepResult outcome_;
  double loss_;
  bool was_skipped_ = false;
  bool stop_ = false;
  bool looked_ = false;
  bool retired_ = false;
  bool standing_in_ = false;
  std::int64_t exceptions_ = 0;

  // Of the last swap. Kept, so that a steady step allocates none of them.
  std::vector<std::uint8_t> messages_;
  std::vector<Report> reports_;
  std::vector<std::span<const std::uint8_t>> gradient_forms_;
  std::vector<std::span<const std::uint8_t>> buffer_flags_;
  std::vector<double> weights_;
  std::vector<double> per_rank_;
};

}  // namespace covey
