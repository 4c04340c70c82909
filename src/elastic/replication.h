#pragma once

#include "state/whole_state.h"
#include "step/owners.h"

namespace covey {

/// What lets a synchronous job lose any of its workers. Every worker has all of the optimizer's state and gets the
/// whole gradient. It then *votes*, and applies the update once it has everyone's vote, which needs nobody's help.
struct Replication {
  explicit Replication(const Arena& arena) : state(arena) {}

  void apply();

  WholeState state;
  std::function<void()> before_vote;  ///< It may throw PeerError, to have the step redone.
  bool has_voted = false;             ///< For the update that the rest describe.
  std::vector<Rule> rules;
  double scale = 1;
  std::size_t threads = 1;
};

/// `summers` only combine the gradients.
std::unique_ptr<Owners> replicate(std::unique_ptr<Owners> summers, Worker& worker, LocalGradients& gradients,
                                  Replication& replication);

}  // namespace covey
