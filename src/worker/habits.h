#pragma once

#include <cstdint>
#include <vector>

#include "worker/edited_state.h"

namespace covey {

/// What an adapter has seen the caller's loop do since the last step. A synchronous step then either gives the result
/// of one process, or says why it cannot.
struct Habits {
  /// The adapter reports every gradient that is cleared before the next pass begins, so any other is a leftover.
  bool reports_clearing = false;
  /// The loop may have changed weights. The next step compares all of them, and not just a sample.
  bool touched_weights = false;
  /// The next reduce_gradients() asks for the gradients that the last step used.
  bool looks_back = false;
  /// The seed of the generator that the model draws from, if it has drawn; otherwise 0.
  std::uint64_t seed = 0;
  /// A fingerprint of the data set, if the loop reads all of it and not a share; otherwise 0.
  std::uint64_t data = 0;
  /// The loop's changes to the optimizer's state, which the next step applies.
  EditedState state;
  /// Set by each step: the parameters whose gradients it left uncombined, each worker having its own part.
  std::vector<std::size_t> uncombined;
};

}  // namespace covey
