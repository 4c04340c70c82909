#pragma once

#include <filesystem>
#include <limits>
#include <optional>

#include "config/resolve.h"
#include "covey/plan.h"
#include "layers/split_layers.h"
#include "layers/whole_layers.h"
#include "pipeline/pipeline.h"
#include "plan/what_if.h"
#include "state/checkpoint.h"
#include "strategy/recovery.h"
#include "worker/habits.h"

namespace covey {

/// What the caller's loop has told this worker for its next step.
struct Requests {
  double loss = std::numeric_limits<double>::quiet_NaN();
  bool stop = false;
};

/// Where the plan has put the model's layers.
class ModelLayout {
 public:
  virtual ~ModelLayout() = default;

  [[nodiscard]] virtual PlanSummary plan(const plan::WhatIf& what_if) const = 0;
  /// Collective. Updates the split parameters alone, and drops their gradients.
  virtual StepResult step_split_layers() = 0;
  /// If this is true, new weights may still be on their way after step(). The adapter then calls wait_for_weights()
  /// with a parameter before it is used, and with none before a backward pass.
  [[nodiscard]] virtual bool overlaps_forward() const = 0;
  virtual void wait_for_weights(std::optional<std::size_t> parameter) = 0;
};

/// The GPU that holds the framework's tensors. The adapter then leaves all layers to the framework.
class Accelerator {
 public:
  virtual ~Accelerator() = default;

  /// A frozen parameter's gradient takes memory from the first call, so an adapter asks only when it has one.
  virtual std::shared_ptr<std::byte> memory(Arena::Half half, std::size_t parameter) = 0;
  /// The adapter names the stream that it computes on, before a pass's gradients and before each collective call.
  virtual void use_stream(void* stream) = 0;
  /// An adapter calls this to avoid waiting for the GPU. It returns true if this worker is alone and steps on the GPU.
  /// Gradients then need not be reported before step(), and only was_skipped() knows whether the update was applied.
  virtual bool run_ahead() = 0;
  virtual bool was_skipped() = 0;
};

/// The record of a run.
class RunRecord {
 public:
  virtual ~RunRecord() = default;

  virtual void add_value(std::string_view name, double value) = 0;
  [[nodiscard]] virtual Pace pace() const = 0;
};

/// A strategy does everything between one backward pass and the next forward pass. Adapters know no more of the core
/// than this class and its parts. Only one thread at a time may call it.
class Strategy {
 public:
  /// In an elastic job, only `arena`, `notices`, `accelerator`, `recovery` and `record` outlive a generation.
  struct Parts {
    const Arena* arena = nullptr;
    LocalGradients* gradients = nullptr;
    Requests* requests = nullptr;
    WholeLayers* whole_layers = nullptr;
    SplitLayers* split_layers = nullptr;
    ModelLayout* layout = nullptr;
    Notices* notices = nullptr;
    Habits* habits = nullptr;            ///< Null unless all workers step together.
    Accelerator* accelerator = nullptr;  ///< Null for a model on the CPU.
    Recovery* recovery = nullptr;        ///< Null unless the job is elastic.
    RunRecord* record = nullptr;         ///< Null unless the run is recorded.
    Pipeline* pipeline = nullptr;
  };

  struct Status {
    std::int64_t steps = 0;
    /// The last step(), or the last stand_in(), learned that some worker was asked to stop.
    bool was_asked_to_stop = false;
    double epsilon = std::numeric_limits<double>::quiet_NaN();  ///< The privacy budget spent so far, if there is one.
  };

  virtual ~Strategy() = default;

  virtual Parts parts() = 0;
  [[nodiscard]] virtual Status status() const = 0;

  /// The next backward pass is a mean over this many samples. A second call in one step is collective.
  virtual void set_samples(double samples) = 0;
  /// Collective among the workers that step together, whose reports it returns; none if a worker has been lost. Until
  /// `LocalGradients::end_weighed_pass`, backward passes are means over `own.samples`, whatever set_batch() says.
  virtual std::vector<PassReport> weigh_pass(const PassReport& own) = 0;
  /// A loader has handed out `rows` of a global batch of `total`; `total` is 0 once it has no more. The shares of its
  /// `sampler`, which may be null and must live until the next call, then follow the workers' speeds.
  virtual void set_batch(double rows, double total, Sampler* sampler) = 0;
  /// There is one rule for each parameter.
  virtual void set_rules(std::vector<Rule> rules) = 0;
  /// Tells where the buffers are now, if the framework may have moved them.
  virtual void move_buffers(std::span<const std::span<std::byte>> places) = 0;

  /// Replaces the local gradients with the combined ones. The other workers may call this too, or step().
  virtual void reduce_gradients() = 0;
  virtual StepResult step() = 0;
  /// A worker with no batches left calls this to take part in the others' next step. It returns nothing once all
  /// workers are calling it, and they then have the same weights.
  virtual std::optional<StepResult> stand_in() = 0;
  /// The framework is going away. stand_in() still works, and touches none of its memory.
  virtual void retire() = 0;

  virtual OptimizerState& optimizer_state() = 0;
  /// `state` gives the model, sampler and extra. Only rank 0 writes; on other ranks this returns at once.
  virtual void save(const std::filesystem::path& folder, TrainingState state) = 0;
  /// Collective. Returns the extra state.
  virtual std::string load(const std::filesystem::path& folder, TrainingState state) = 0;

  // The rest are shorthands for the parts.
  const Arena& arena() { return *parts().arena; }
  LocalGradients& gradients() { return *parts().gradients; }
  Requests& requests() { return *parts().requests; }
  WholeLayers& whole_layers() { return *parts().whole_layers; }
  SplitLayers& split_layers() { return *parts().split_layers; }
  ModelLayout& layout() { return *parts().layout; }
  [[nodiscard]] std::int64_t steps() const { return status().steps; }
  /// Returns where the framework's tensor for a parameter, or for its gradient, begins: in the arena, or on the GPU.
  /// The pointer keeps that memory alive.
  std::shared_ptr<std::byte> memory(Arena::Half half, std::size_t parameter);
  /// Call this as soon as the model has its weights. A save that is given the result holds only what trains.
  FrozenBase frozen_base();
  /// These two do nothing if the part is missing.
  void use_stream(void* stream);
  void add_value(std::string_view name, double value);
};

}  // namespace covey
