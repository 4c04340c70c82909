#pragma once

#include "state/whole_state.h"
#include "strategy/strategy.h"

namespace covey {

/// Optimizer state that an asynchronous strategy hands from one generation of an elastic job to the next.
struct CarriedState {
  explicit CarriedState(const Arena& arena) : own(arena), outer(arena) {}

  WholeState own;              ///< Of this worker's optimizer.
  WholeState outer;            ///< Of the servers' own optimizer.
  std::string outer_settings;  ///< What else the servers' rules depend on.
};

/// What an elastic job needs from the strategy of each generation.
class Resumable : public Strategy {
 public:
  /// Saves a checkpoint of `state.step` steps, whatever this worker's rank.
  virtual void write(const std::filesystem::path& folder, TrainingState state) = 0;
  /// A synchronous strategy has nothing to copy, since every worker of an elastic job has its whole state.
  virtual void copy_state_out(CarriedState& /*state*/) {}
  /// Collective. Goes on from that many steps.
  virtual void resume(const CarriedState& state, std::int64_t steps) = 0;
  /// The result of the last step that came as far as its update, even if it then failed.
  [[nodiscard]] virtual StepResult outcome() const = 0;
};

}  // namespace covey
