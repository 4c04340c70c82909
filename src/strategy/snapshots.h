#pragma once

#include <map>

#include "covey/group.h"
#include "covey/optimizers.h"
#include "covey/sampler.h"
#include "strategy/strategy.h"

namespace covey {

/// Keeps the snapshots that `Recovery` needs for a C++ loop: its rules, its sampler and its tracked state. Unless the
/// job is elastic, it does nothing.
class Snapshots {
 public:
  Snapshots(Strategy& strategy, Group group, std::vector<Rule>& rules, std::optional<Sampler>& sampler)
      : strategy_(strategy),
        recovery_(strategy.parts().recovery),
        group_(std::move(group)),
        rules_(rules),
        sampler_(sampler) {}

  void track(std::function<std::string()> save, std::function<void(const std::string&)> restore);
  /// Returns false if the job is in a later epoch. The sampler then advances one epoch, so that a loop can count them.
  bool before_batch();
  void end_epoch();
  /// A pipeline redoes steps only within their epoch, so at an epoch's end every worker gets all of its state.
  void secure_finished_epoch();
  void before_step();
  void end_step();

  [[nodiscard]] bool must_recover() const { return recovery_ != nullptr && recovery_->must_recover(); }
  void recover();
  /// Undoes what the caller has changed since a step that was not committed.
  void roll_back();
  /// Rolls back and takes part in the job again. Returns false if there was nothing to roll back.
  bool resume();

  /// Rebuilds the sampler if this worker's rank or the group's size has changed.
  void follow_group();

 private:
  struct Tracked {
    std::function<std::string()> save;
    std::function<void(const std::string&)> restore;
  };

  [[nodiscard]] std::string describe() const;

  Strategy& strategy_;
  Recovery* recovery_;
  Group group_;
  std::vector<Rule>& rules_;
  std::optional<Sampler>& sampler_;
  std::vector<Tracked> tracked_;
  std::optional<std::string> taken_;                // The snapshot from before this step's first batch.
  std::optional<std::string> due_;                  // The snapshot to restore before the next batch.
  std::map<std::int64_t, std::string> restorable_;  // A pipeline may go back several steps, whose snapshots these are.
  std::int64_t steps_ = 0;                          // The steps that the loop has taken.
  std::pair<int, int> dealt_to_{group_.rank(), group_.size()};
  bool spans_epochs_ = false;
  int batches_ = 0;  // How many batches the loop has asked for in this step.
};

}  // namespace covey
