#pragma once

#include "worker/arrangement.h"
#include "worker/arrivals.h"
#include "worker/observer.h"

namespace covey {

class GpuArena;

/// What an adapter tells the core about a linear or embedding layer whose passes it reports.
struct LayerDescription {
  std::string name;
  bool is_embedding = false;
  std::size_t weight = 0;  ///< Which parameter that is.
  std::optional<std::size_t> bias;
  std::int64_t padding = -1;
};

/// What an adapter tells the core about a model.
struct ModelDescription {
  /// Each once, in the order of the forward pass as far as it is known. A layer's may have no `data`, and is then drawn
  /// from `seed`, as PyTorch's layers draw theirs.
  std::vector<Tensor> parameters;
  std::vector<Tensor> buffers;  ///< State that no gradient changes, such as running statistics.
  bool has_local_batch_norm = false;
  bool overlap_forward = false;  ///< The adapter calls wait_for_weights() before each use of a weight.
  std::vector<LayerDescription> layers;
  std::size_t threads = 1;  ///< That the framework computes with.
  std::uint64_t seed = 0;
  bool has_own_optimizer = false;  ///< The adapter gives no rules, and updates the weights after each step.
  std::shared_ptr<net::Memory> shared_weights;  ///< Another worker's, to use in place of this one's own.
  std::shared_ptr<net::Memory> shared_gradients;
  bool has_same_weights = false;   ///< On all workers, so none need be sent.
  bool can_redo_steps = false;     ///< The adapter does what `Recovery` asks of it.
  std::int64_t earlier_steps = 0;  ///< For the record: those that the framework's own optimizer has taken.
  Device device;                   ///< Of all parameters. Buffers may lie anywhere.
  void* stream = nullptr;          ///< On which the framework computes there.
  std::vector<bool> is_frozen;     ///< By parameter, or empty. On a GPU these take room for their weights alone.
  std::shared_ptr<GpuArena> gpu;   ///< Set by the core, in the description of such a model's copy on the host.
};

/// One worker's model, and where its plan puts it. The parts of a synchronous strategy share this.
class Worker {
 public:
  /// Collective. Every worker starts from rank 0's weights.
  Worker(const Group& workers, const ModelDescription& description, const TrainingOptions& options);

  [[nodiscard]] Arrangement& now() const { return *arrangement_; }
  /// Collective, between two steps: moves the weights and the optimizer's state from a plan that splits nothing.
  void rearrange(plan::Plan plan, std::span<const Rule> rules);
  /// An all-gather that is done once all that any worker has put here before it has arrived.
  void fence(const Buffer& input = {}, const Buffer& output = {}) const;
  /// A forked child shares the arena with its parent, and with any other child.
  void refuse_forked_child() const;
  /// Calls `body(offset, bytes)` for each stretch of the arena that is not split.
  void for_whole_stretches(const std::function<void(std::size_t, std::size_t)>& body) const;

  Group group;
  std::shared_ptr<Communicator> communicator;
  int number;  ///< Among the group's optimizers.
  std::size_t threads;
  std::shared_ptr<GpuArena> gpu;  ///< Where the framework's tensors are, if not in the arena.
  bool is_resident;               ///< A step does not touch the arena, but only that twin.
  plan::Model model;
  Arena arena;
  Replicas replicas;
  Arrivals arrivals;
  Observer observer;
  bool fuses = true;  ///< Every worker's CPU has FMA, or none has.

 private:
  std::unique_ptr<Arrangement> arrange(plan::Plan plan);
  void start_from_rank_zero(std::uint64_t seed);

  int pid_;
  Compression compression_;
  int arrangements_ = 0;
  std::unique_ptr<Arrangement> arrangement_;
};

}  // namespace covey
