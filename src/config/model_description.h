#pragma once

#include "net/memory.h"
#include "plan/plan.h"
#include "state/tensor.h"

namespace covey {

class GpuArena;

/// What an adapter tells the core about a linear or embedding layer whose passes it reports.
struct LayerDescription {
  std::string name;
  bool is_embedding = false;
  std::size_t weight = 0;  ///< The weight's index among the parameters.
  std::optional<std::size_t> bias;
  std::int64_t padding = -1;
  /// The weight has a row for each input, as in Hugging Face's Conv1D. The adapter then swaps the two factors.
  bool is_transposed = false;
};

/// What an adapter tells the core about a model.
struct ModelDescription {
  /// Each parameter appears once, in the order of the forward pass as far as that is known. A layer's parameter may be
  /// meta, with no `data`; it is then drawn from `seed`, as PyTorch's layers initialise theirs.
  std::vector<Tensor> parameters;
  std::vector<Tensor> buffers;  ///< State that no gradient changes, such as running statistics.
  bool has_local_batch_norm = false;
  bool overlap_forward = false;  ///< The adapter calls wait_for_weights() before each use of a weight.
  std::vector<LayerDescription> layers;
  std::size_t threads = 1;  ///< The worker's share of the cores, with which the framework computes too.
  std::uint64_t seed = 0;
  bool has_own_optimizer = false;  ///< The adapter gives no rules, and updates the weights after each step.
  std::shared_ptr<net::Memory> shared_weights;  ///< The arena uses this memory in place of its own.
  std::shared_ptr<net::Memory> shared_gradients;
  bool has_same_weights = false;   ///< All workers have the same weights, so none need be sent.
  bool can_redo_steps = false;     ///< The adapter does what `Recovery` asks of it.
  std::int64_t earlier_steps = 0;  ///< Steps that the framework's own optimizer has taken, for the run's record.
  Device device;                   ///< All parameters lie on this device. Buffers may lie anywhere.
  void* stream = nullptr;          ///< The GPU's stream on which the framework computes.
  std::vector<bool> is_frozen;     ///< It is by parameter, or empty. A frozen one gets no memory for gradients.
  std::shared_ptr<GpuArena> gpu;   ///< The core sets this when it describes a GPU model's copy on the host.
  /// The adapter fills the meta parameters itself, once `StagePlanner::plan_for_memory` has said which it must hold.
  bool fills_meta_parameters = false;
};

/// Returns the parameters as the planner sees them.
plan::Model as_matrices(const ModelDescription& description);

}  // namespace covey
