#pragma once

#include "elastic/replication.h"
#include "strategy/resumable.h"

namespace covey {

/// What one worker of an elastic job keeps from generation to generation: enough for the job to go on from it alone.
class ElasticState {
 public:
  /// Moves the parameters into `arena`, at which `model` then points.
  explicit ElasticState(const ModelDescription& given);

  /// Tells where the framework's buffers are. After let_buffers_go(), private copies take their place.
  void move_buffers(std::span<const std::span<std::byte>> places);
  void let_buffers_go();
  void remember_buffers();
  /// This runs before a generation's strategy is made, since a worker that was left out may still write to shared
  /// memory.
  void prepare_for_generation();

  /// Copies the state of the servers, and of this worker's own optimizer, if the last copy is old enough.
  void copy_state_if_due(Resumable& strategy);
  /// Collective. Gives all workers rank 0's state and, with `with_weights`, its weights.
  void hand_over(const Group& group, bool with_weights);

  Arena arena;
  ModelDescription model;
  RestorePoint::BufferValues buffers;  ///< The buffers as the last step left them.
  Replication replication;
  std::unique_ptr<CarriedState> carried;

 private:
  Deadline next_copy_{1};
  double copy_interval_ = 1;
};

}  // namespace covey
