#pragma once

#include "state/whole_state.h"
#include "step/owners.h"

namespace covey {

/// Lets a synchronous job survive the loss of any worker. Every worker has all of the optimizer's state and gets the
/// whole gradient. It then *votes*, and once it has everyone's vote it applies the update with no more communication.
struct Replication {
  explicit Replication(const Arena& arena) : state(arena) {}

  void apply();

  WholeState state;
  std::function<void()> before_vote;  ///< It may throw PeerError, to have the step redone.
  bool has_voted = false;             ///< This worker has voted for the update that the next members describe.
  std::vector<Rule> rules;
  double scale = 1;
  std::size_t threads = 1;
};

/// Returns owners under which every worker runs the whole update. `summers` only combine the gradients.
std::unique_ptr<Owners> replicate(std::unique_ptr<Owners> summers, Worker& worker, LocalGradients& gradients,
                                  Replication& replication);

}  // namespace covey
