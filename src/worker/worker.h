#pragma once

#include "config/model_description.h"
#include "exchange/exchanges.h"
#include "state/owned_state.h"
#include "state/shards.h"
#include "state/staged_weights.h"
#include "worker/arrivals.h"
#include "worker/observer.h"

namespace covey {

class Worker;

/// All of a worker's memory and windows that follow from a plan. A new plan gets a new one.
struct Arrangement {
  /// Nothing may be sent to it until every worker has made its own.
  Arrangement(const Worker& worker, std::uint64_t id, plan::Plan chosen);

  [[nodiscard]] const Holding& holding(std::size_t parameter) const { return pieces.holdings.at(parameter); }

  plan::Plan plan;
  Pieces pieces;
  GradientInbox inbox;
  FactorBuffer factors;
  Exchanges exchanges;
  OwnedState state;
  Shards shards;
  StagedWeights staged;
};

/// One worker's model, and where its plan puts it. The parts of a synchronous strategy share this.
class Worker {
 public:
  /// Collective. Every worker starts from rank 0's weights.
  Worker(const Group& workers, const ModelDescription& description, TrainingOptions options, plan::Plan first);

  [[nodiscard]] Arrangement& now() const { return *arrangement_; }
  /// Collective, between two steps: moves the weights and the optimizer's state from a plan that splits nothing.
  void rearrange(plan::Plan plan, std::span<const Rule> rules);
  /// Moves the replicated parameters and their gradients to huge pages, which commits their memory.
  /// The gradients of a model that is largely frozen stay as they are.
  void use_huge_pages() const;
  /// Gives back the memory of a gradient that does not exist.
  void release_gradient(std::size_t parameter) const;
  /// An all-gather that ends only when all one-sided puts that any worker made to this one before it have arrived.
  void fence(const Buffer& input = {}, const Buffer& output = {}) const;
  /// Throws in a forked child, since that shares the arena with its parent and with any other child.
  void refuse_forked_child() const;
  /// Calls `body(offset, bytes)` for each stretch of the arena that is replicated.
  void for_whole_stretches(const std::function<void(std::size_t, std::size_t)>& body) const;

  Group group;
  std::shared_ptr<Communicator> communicator;
  int number;  ///< The index of this optimizer among the group's optimizers.
  std::size_t threads;
  std::shared_ptr<GpuArena> gpu;  ///< Where the framework's tensors are, if not in the arena.
  bool is_resident;               ///< Steps run on the GPU, and do not touch the arena.
  plan::Model model;
  Arena arena;
  Replicas replicas;
  Arrivals arrivals;
  Observer observer;
  std::vector<bool> is_gradient_spare;       ///< A new plan has no use for its memory, once the loop has dropped it.
  std::function<void()> before_rearranging;  ///< It saves whatever lives in the arrangement that is about to go.

 private:
  friend Arrangement;

  std::unique_ptr<Arrangement> arrange(plan::Plan plan);
  void start_from_rank_zero(const ModelDescription& description);

  int pid_;
  TrainingOptions options_;
  bool fuses_;  // Products may use FMA, since it rounds alike on all workers.
  int arrangements_ = 0;
  std::unique_ptr<Arrangement> arrangement_;
};

}  // namespace covey
