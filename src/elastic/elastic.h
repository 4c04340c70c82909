#pragma once

#include "elastic/deferred_saves.h"
#include "elastic/elastic_state.h"
#include "group/membership.h"
#include "strategy/wrapper.h"

namespace covey {

/// Training that goes on when workers are lost or join. Each generation gets a new strategy over the same arena.
///
/// A failure only marks the generation as *broken*: calls then do nothing, until step() or stand_in() settles with the
/// other survivors whether the step counts.
class Elastic final : public Wrapper, public Recovery {
 public:
  Elastic(const Group& world, const ModelDescription& model, Configuration config);
  ~Elastic() override;

  Parts parts() override;
  [[nodiscard]] Status status() const override;

  void set_samples(double samples) override;
  std::vector<PassReport> weigh_pass(const PassReport& own) override;
  void set_rules(std::vector<Rule> rules) override;
  void move_buffers(std::span<const std::span<std::byte>> places) override;

  void reduce_gradients() override;
  StepResult step() override;
  std::optional<StepResult> stand_in() override;
  void retire() override;

  void save(const std::filesystem::path& folder, TrainingState state) override;
  std::string load(const std::filesystem::path& folder, TrainingState state) override;

  [[nodiscard]] bool must_recover() const override { return turn_.has_value() || is_new_ || went_back_from_; }
  std::string recover(const Describe& describe) override;
  void take_part() override;
  [[nodiscard]] bool is_current() const override { return is_current_; }
  [[nodiscard]] std::vector<std::int64_t> restorable_steps() const override { return point().restorable_steps(); }
  void secure() override;

 private:
  using Turn = Membership::Turn;

  [[nodiscard]] Strategy& inner() const override { return *inner_; }
  [[nodiscard]] RestorePoint& point() const { return kept_.replication.point; }
  void go_back();
  [[noreturn]] void give_up_lost_steps() const;
  bool attempt(const std::function<void()>& action);
  void break_off(const std::string& reason);
  void check_for_changes();
  StepResult count(StepResult result);
  std::optional<StepResult> settle_step(bool finishing);
  std::optional<std::string> regroup(const Describe& describe);
  std::string enter(const Group& fresh, const Describe& describe);
  [[nodiscard]] std::unique_ptr<Resumable> build(const Group& group, bool is_later) const;
  void stand_apart();
  void leave();

  bool write(const std::filesystem::path& folder, TrainingState state);
  void write_deferred();
  void follow_chief();
  std::string find_missing_save();
  void secure_last_save();

  Group world_;
  GroupOptions job_;
  Configuration config_;
  bool exact_;
  std::string summary_;
  mutable ElasticState kept_;
  DeferredSaves deferred_{kept_.arena, kept_.replication.state};
  std::shared_ptr<Membership> membership_;
  Group group_;                  // Of this generation, for the strategy alone.
  std::optional<Group> coming_;  // It becomes the caller's group in take_part().
  std::unique_ptr<Resumable> inner_;
  std::vector<Rule> rules_;
  Progress progress_;
  std::optional<Turn> turn_;  // The workers have agreed on it, and recover() has yet to take it.
  std::optional<Clock::time_point> broken_since_;
  std::optional<std::int64_t> went_back_from_;  // The steps that a pipeline had taken when it lost a stage.
  bool is_new_;
  bool is_current_;
  bool has_state_ = true;
  bool rests_ = false;
  bool retired_ = false;
  std::int64_t chief_since_ = 0;
  bool has_saved_as_chief_ = false;
  bool may_lack_save_ = false;  // This worker has become the chief, and has neither stepped nor saved since.
  std::string failed_save_;     // Why a deferred save failed, since the last step.
};

/// Tells the launcher that federated training under --min goes on when a client is lost.
void mark_job_as_federated(const Group& group);

}  // namespace covey
