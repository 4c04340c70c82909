#pragma once

#include <filesystem>
#include <optional>

#include "config/settings.h"
#include "covey/group.h"
#include "covey/plan.h"
#include "covey/training.h"
#include "layers/split_layers.h"
#include "layers/whole_layers.h"
#include "state/checkpoint.h"
#include "strategy/recovery.h"
#include "worker/habits.h"

namespace covey {

/// Everything between one backward pass and the next forward pass. Adapters know no more of the core than this.
/// One thread at a time may call it.
class Strategy {
 public:
  virtual ~Strategy() = default;

  [[nodiscard]] virtual const Arena& arena() const = 0;
  /// The arena's, as a pointer that keeps it alive. Adapters use memory_of().
  [[nodiscard]] virtual std::shared_ptr<std::byte> memory(Arena::Half half) const {
    return {arena().memory(half), arena().data(half)};
  }
  /// Null for a model on the CPU.
  [[nodiscard]] virtual GpuArena* gpu_arena() const { return nullptr; }
  /// The adapter then leaves all layers to the framework, and names the stream that it computes on before a pass's
  /// gradients and before each collective call.
  [[nodiscard]] virtual bool is_on_gpu() const { return false; }
  virtual void use_stream(void* /*stream*/) {}
  /// For an adapter that would rather not wait for the GPU. True if this worker is alone and its model resident.
  /// Gradients then need not be named before step(), which may report an update that was_skipped() later denies.
  virtual bool run_ahead() { return false; }
  virtual bool was_skipped() { return false; }
  virtual WholeLayers& whole_layers() = 0;
  virtual SplitLayers& split_layers() = 0;
  [[nodiscard]] virtual PlanSummary plan(const std::optional<Cluster>& what_if) const = 0;

  /// A backward pass has finished with this parameter's gradient in the arena. Unless it is `known_finite`, it is
  /// scanned.
  virtual void gradient_ready(std::size_t parameter, bool known_finite) = 0;
  /// Something else has written it; or it is gone, as after zero_grad().
  virtual void gradient_changed(std::size_t parameter) = 0;
  virtual void gradient_dropped(std::size_t parameter) = 0;
  [[nodiscard]] virtual bool has_gradient(std::size_t parameter) const = 0;
  /// Whether any of it is in the arena; and whether any is kept as factors.
  [[nodiscard]] virtual bool gradient_is_in_arena(std::size_t parameter) const = 0;
  [[nodiscard]] virtual bool gradient_has_factors(std::size_t parameter) const = 0;
  /// While more calls have held than let go, gradients wait for step() instead of leaving during the backward pass.
  virtual void hold_gradients(bool hold) = 0;

  /// The next backward pass is a mean over this many samples. A second call in one step is collective.
  virtual void set_samples(double samples) = 0;
  /// A loader has handed out `rows` of a global batch of `total`; `total` is 0 once it has no more. The shares of its
  /// `sampler`, which may be null and must live until the next call, then follow the workers' speeds.
  virtual void set_batch(double rows, double total, Sampler* sampler) = 0;
  /// This worker's weight in the current pass, in a unit that all workers share.
  [[nodiscard]] virtual double pass_weight() const = 0;
  virtual void set_loss(double loss) = 0;
  /// By parameter.
  virtual void set_rules(std::vector<Rule> rules) = 0;
  /// Tells where the buffers are now, if the framework may have moved them.
  virtual void move_buffers(std::span<const std::span<std::byte>> places) = 0;
  virtual void request_stop() = 0;
  /// Whether the last step, or the end of standing in, brought word that some worker was asked to stop.
  [[nodiscard]] virtual bool was_asked_to_stop() const = 0;

  /// Null unless all workers step together. In an elastic job it lasts for one generation.
  virtual Habits* habits() { return nullptr; }

  /// Replaces the local gradients with the combined ones. The other workers may call this too, or step().
  virtual void reduce_gradients() = 0;
  /// Whether the arena holds the combined gradients.
  [[nodiscard]] virtual bool gradients_are_reduced() const = 0;
  virtual StepResult step() = 0;
  /// Updates the split parameters alone, and drops their gradients.
  virtual StepResult step_split_layers() = 0;
  /// For a worker with no batches left: takes part in the others' next step, or returns nothing once all are here. All
  /// then have the same weights.
  virtual std::optional<StepResult> stand_in() = 0;
  /// The framework is going away. stand_in() still works, and touches none of its memory.
  virtual void retire() = 0;

  /// Under `overlap_forward`: for a parameter before it is used, and with none before a backward pass.
  virtual void wait_for_weights(std::optional<std::size_t> parameter) = 0;

  [[nodiscard]] virtual std::int64_t steps() const = 0;
  /// Of privacy, spent so far; NaN where none is promised.
  [[nodiscard]] virtual double epsilon() const { return std::numeric_limits<double>::quiet_NaN(); }
  virtual OptimizerState& optimizer_state() = 0;
  /// `state` gives the model, sampler and extra. Only rank 0 writes; on other ranks this returns at once.
  virtual void save(const std::filesystem::path& folder, TrainingState state) = 0;
  /// Collective. Returns the extra state.
  virtual std::string load(const std::filesystem::path& folder, TrainingState state) = 0;

  /// For the record of the run, if there is one.
  virtual void add_value(std::string_view name, double value);
  [[nodiscard]] virtual Pace pace() const { return {}; }

  /// Null unless the job is elastic. What whole_layers() and split_layers() return then lasts for one generation.
  virtual Recovery* recovery() { return nullptr; }
};

/// Where the framework's tensor for a parameter, or for its gradient, begins: in the arena, or in its twin on a GPU.
/// There a frozen parameter's gradient takes memory from the first call, so an adapter asks only when it has one.
std::shared_ptr<std::byte> memory_of(const Strategy& strategy, Arena::Half half, std::size_t parameter);

/// Collective. Every worker starts from rank 0's weights and buffers. A `ps` task serves them instead, and then exits.
std::unique_ptr<Strategy> make_strategy(const Group& group, const ModelDescription& model,
                                        const TrainingOptions& options);

}  // namespace covey
