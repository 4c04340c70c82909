#pragma once

#include <deque>

#include "strategy/buffers.h"
#include "strategy/local_gradients.h"
#include "strategy/owner.h"
#include "strategy/strategy.h"

namespace covey {

/// Synchronous data parallelism in which the workers themselves own the slices.
///
/// A step is: offer gradients (during the backward pass), swap reports, update and publish the owned pieces, and
/// wait for the others' pieces. The swap of reports is the commit point: no weight or state changes before it.
class AllReduce final : public Strategy {
 public:
  AllReduce(const Group& group, ModelDescription model, TrainingOptions options);

  [[nodiscard]] const Arena& arena() const override { return arena_; }
  void gradient_ready(std::size_t parameter, bool known_finite) override { gradients_.ready(parameter, known_finite); }
  void gradient_changed(std::size_t parameter) override { gradients_.changed(parameter); }
  void gradient_dropped(std::size_t parameter) override { gradients_.dropped(parameter); }
  [[nodiscard]] bool has_gradient(std::size_t parameter) const override { return gradients_.exists(parameter); }
  void hold_gradients(bool hold) override { gradients_.hold(hold); }
  void set_samples(double samples) override;
  void set_batch(double rows, double total) override { gradients_.set_batch(rows, total); }
  [[nodiscard]] double pass_weight() const override;
  void set_loss(double loss) override { loss_ = loss; }
  void set_rules(std::vector<Rule> rules) override;
  void move_buffers(std::span<const std::span<std::byte>> places) override { buffers_.move(places); }
  void request_stop() override { stop_ = true; }

  void reduce_gradients() override;
  [[nodiscard]] bool gradients_are_reduced() const override { return gradients_.reduced(); }
  StepResult step() override { return negotiate(Intent::step).value_or(StepResult{}); }
  std::optional<StepResult> stand_in() override { return negotiate(Intent::finish); }
  void retire() override;
  void wait_for_weights(std::size_t parameter) override;
  void wait_for_all_weights() override { wait_for_weights(arena_.size()); }

  [[nodiscard]] std::int64_t steps() const override { return steps_; }
  OptimizerState& optimizer_state() override;
  void save(const std::filesystem::path& folder, TrainingState state) override;
  std::string load(const std::filesystem::path& folder, TrainingState state) override;

 private:
  // The weights of the parameters from `first` on are in place once `arrival` is done.
  struct Stage {
    std::size_t first;
    Work arrival;
  };

  std::optional<StepResult> negotiate(Intent intent, double next_samples = 0);
  void swap_reports(Intent intent, double next_samples);
  [[nodiscard]] Contributions contributions(bool reduced) const;
  Contributions reduced_contributions();
  void serve_reduce();
  StepResult serve_step(bool reduced);
  void check_replicas() const;
  void agree_on_rules();
  bool log_exceptions(bool reduced);
  double gradient_norm(const Contributions& from);
  void update(const Contributions& from, double scale);
  void fence(const Buffer& input = {}, const Buffer& output = {});

  Group group_;
  std::shared_ptr<Communicator> communicator_;
  TrainingOptions options_;
  bool overlap_forward_;
  bool warn_of_batch_norm_;
  int number_;
  Arena arena_;
  Pieces pieces_;
  Replicas replicas_;
  DenseExchange dense_;
  OptimizerState state_;
  LocalGradients gradients_;
  Owner owner_;
  Buffers buffers_;
  Group neighbours_;

  std::vector<Rule> rules_;
  std::uint32_t rules_hash_ = 0;
  std::int64_t steps_ = 0;
  double loss_;
  bool stop_ = false;
  bool looked_ = false;
  bool retired_ = false;
  bool standing_in_ = false;
  std::int64_t exceptions_ = 0;

  // Of the last swap. Kept, so that a steady step allocates none of them.
  std::vector<std::uint8_t> messages_;
  std::vector<Report> reports_;
  std::vector<std::span<const std::uint8_t>> gradient_flags_;
  std::vector<std::span<const std::uint8_t>> buffer_flags_;
  std::vector<double> weights_;
  std::vector<double> per_rank_;
  std::deque<Stage> stages_;
};

}  // namespace covey
