#pragma once

#include "elastic/restore_point.h"
#include "step/owners.h"

namespace covey {

/// Lets a synchronous job survive the loss of any worker. Every worker has all of the optimizer's state and gets the
/// whole gradient. It then *votes*, and once it has everyone's vote it applies the update with no more communication.
struct Replication {
  Replication(const Arena& arena, RestorePoint::BufferValues& buffers) : state(arena), point(arena, state, buffers) {}

  void apply();

  WholeState state;
  std::function<void()> before_vote;  ///< It may throw PeerError, to have the step redone.
  bool has_voted = false;             ///< This worker has voted for the update that the next members describe.
  std::vector<Rule> rules;
  double scale = 1;
  std::size_t threads = 1;

  // A pipeline's stages update their own parameters, and the rest serves them.
  RestorePoint point;
  std::int64_t steps = 0;  ///< The steps before the one that is under way.
  std::function<bool()> change_is_due;
  Worker* worker = nullptr;  ///< That of the newest strategy.
};

/// Returns owners under which every worker runs the whole update. `summers` only combine the gradients.
std::unique_ptr<Owners> replicate(std::unique_ptr<Owners> summers, Worker& worker, LocalGradients& gradients,
                                  Replication& replication);

}  // namespace covey
