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
  std::size_t threads = 1;  ///< The worker's share of the cores, with which the framework computes too.
  std::uint64_t seed = 0;
  bool has_own_optimizer = false;  ///< The adapter gives no rules, and updates the weights after each step.
  std::shared_ptr<net::Memory> shared_weights;  ///< The arena uses this memory in place of its own.
  std::shared_ptr<net::Memory> shared_gradients;
  bool has_same_weights = false;   ///< All workers have the same weights, so none need be sent.
  bool can_redo_steps = false;     ///< The adapter does what `Recovery` asks of it.
  std::int64_t earlier_steps = 0;  ///< For the record: those that the framework's own optimizer has taken.
  Device device;                   ///< Of all parameters. Buffers may lie anywhere.
  void* stream = nullptr;          ///< The GPU's stream on which the framework computes.
  std::vector<bool> is_frozen;     ///< By parameter, or empty. On a GPU these take room for their weights alone.
  std::shared_ptr<GpuArena> gpu;   ///< Set by the core, in the description of such a model's copy on the host.
};

/// The parameters as the planner sees them.
plan::Model as_matrices(const ModelDescription& description);

}  // namespace covey
