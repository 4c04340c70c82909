#pragma once

#include "state/whole_state.h"
#include "strategy/strategy.h"

namespace covey {

/// Optimizer state that an asynchronous strategy hands from one generation of an elastic job to the next.
struct CarriedState {
  explicit CarriedState(const Arena& arena) : own(arena), outer(arena) {}

  WholeState own;              ///< The state of this worker's optimizer.
  WholeState outer;            ///< The state of the servers' outer optimizer.
  std::string outer_settings;  ///< What else the servers' rules depend on.
};

/// What an elastic job needs from the strategy of each generation.
class Resumable : public Strategy {
 public:
  /// Saves a checkpoint of `state.step` steps. Unlike save(), it also writes on ranks other than 0.
  virtual void write(const std::filesystem::path& folder, TrainingState state) = 0;
  /// A synchronous strategy has nothing to copy, since every worker of an elastic job has its whole state.
  virtual void copy_state_out(CarriedState& /*state*/) {}
  /// Collective. Continues training from `state`, with `steps` steps already taken.
  virtual void resume(const CarriedState& state, std::int64_t steps) = 0;
  /// Returns the result of the last step that reached its update, even if the step then failed.
  [[nodiscard]] virtual StepResult outcome() const = 0;
};

}  // namespace covey
