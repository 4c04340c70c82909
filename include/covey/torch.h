#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

#include "covey/group.h"
#include "covey/optimizers.h"
#include "covey/plan.h"
#include "covey/privacy.h"
#include "covey/sampler.h"
#include "covey/training.h"

namespace covey::torch {

struct ParameterGroup {
  std::vector<::torch::Tensor> parameters;
  Rule rule;
};

/// Combines the workers' gradients and updates every worker's weights. Made by distribute().
class Optimizer {
 public:
  struct State;

  /// While one lives, backward passes send nothing. It only saves traffic: passes add up without it too.
  using NoSync = std::shared_ptr<void>;

  explicit Optimizer(std::shared_ptr<State> state);
  Optimizer(Optimizer&&) noexcept = default;
  Optimizer& operator=(Optimizer&&) = delete;
  /// Calls join(), unless an exception is unwinding.
  ~Optimizer();

  /// Returns with the new weights in place. `loss` is needed for Combine::best and for StepResult::loss.
  StepResult step(std::optional<double> loss = std::nullopt);
  void zero_grad();
  /// Updates the split layers alone, from the passes since their last update. Called after each of a step's backward
  /// passes, it gives them a smaller batch than the other layers, which is no longer what one process would compute.
  StepResult step_split_layers();
  /// How each layer is exchanged, and what a step should cost; or the same for other machines. The planner chooses
  /// after the third step.
  [[nodiscard]] PlanSummary plan(const std::optional<Cluster>& what_if = std::nullopt) const;

  /// The next backward pass is a mean over this many samples. Without it, a sampler's rows count, else all workers
  /// count equally. A second call within one step waits for the other workers.
  void set_samples(double samples);
  /// Replaces each parameter's grad(), which is this worker's own, with the combined gradient.
  void reduce_gradients();
  [[nodiscard]] NoSync no_sync();
  /// For a worker that has no batches left: takes part in the others' steps until all have called it. Under every
  /// strategy, all then have the same weights.
  void join();

  /// May be changed between steps, alike on all workers.
  Rule& rule(std::size_t group = 0);
  /// Multiplies every learning rate by `schedule(steps())`.
  void set_schedule(std::function<double(std::int64_t)> schedule);
  /// Of the next step.
  [[nodiscard]] double learning_rate(std::size_t group = 0) const;
  [[nodiscard]] std::int64_t steps() const;

  /// Makes the sampler whose position checkpoints hold and whose rows weigh this worker's gradients.
  Sampler& use_sampler(std::int64_t samples, SamplerOptions options);
  /// That sampler's next share; nothing at the end of an epoch.
  std::optional<Share> next_share();

  /// In an elastic job, whatever `save` returns before a step's first batch is handed to `restore` if that step is
  /// redone, and to that of a worker who joins. The rules and the sampler's position need no such call.
  void track(std::function<std::string()> save, std::function<void(const std::string&)> restore);
  /// In an elastic job: goes to where the job stands, after a step that was not committed or in a worker that joins.
  /// Returns whether it did. next_share() does so too, but ends each epoch that it skips.
  bool catch_up();

  /// Rank 0 writes the model, the optimizer's state, the sampler's position and the JSON `extra`; other ranks need not
  /// call it. A crash at any point leaves the folder's old checkpoint or the new one.
  void save(const std::filesystem::path& folder, const std::string& extra = "{}");
  /// Collective. Returns the saved `extra`. Only rank 0 needs the folder.
  std::string load(const std::filesystem::path& folder);
  /// Collective: load() if rank 0 finds a checkpoint there.
  std::optional<std::string> resume(const std::filesystem::path& folder);
  /// After any worker gets SIGTERM, the next step() saves to `folder` and ends every process with status 143.
  void save_on_sigterm(const std::filesystem::path& folder);
  /// Makes StepResult::stop true on all workers.
  void request_stop();
  /// What the last step() or join() found.
  [[nodiscard]] bool was_asked_to_stop() const;
  /// Adds rank 0's value, such as an accuracy, to the record of the run. With no record it does nothing.
  void log(std::string_view name, double value);
  /// On rank 0 of a recorded run.
  [[nodiscard]] Pace pace() const;
  /// Spent so far in private federated training; NaN otherwise.
  [[nodiscard]] double epsilon() const;

 private:
  friend class Loader;
  std::shared_ptr<State> state_;
};

/// Collective. Moves the model's parameters into Covey's arena and gives every worker rank 0's values.
Optimizer distribute(const Group& group, ::torch::nn::Module& model, const Rule& rule,
                     const TrainingOptions& options = {});
/// Parameters that are in no group are not trained.
Optimizer distribute(const Group& group, ::torch::nn::Module& model, const std::vector<ParameterGroup>& groups,
                     const TrainingOptions& options = {});

/// Layers that take no memory until distribute(), which under `hybrid` makes only this worker's part of each.
::torch::nn::Linear unmade_linear(std::int64_t inputs, std::int64_t outputs, bool bias = true);
::torch::nn::Embedding unmade_embedding(std::int64_t rows, std::int64_t width);

/// Makes split parameters whole until the next step. Operators on them do that themselves; torch::save() and
/// data_ptr() do not. One rank may call it alone.
void gather_weights(const ::torch::nn::Module& model);

/// Collective. Loads a checkpoint's weights and buffers alone, and returns its `extra`.
std::string load_weights(const Group& group, ::torch::nn::Module& model, const std::filesystem::path& folder);

/// Iterates over this worker's shares of one epoch of two tensors, from where the optimizer's sampler stands.
class Loader {
 public:
  using Batch = std::pair<::torch::Tensor, ::torch::Tensor>;

  class Iterator {
   public:
    explicit Iterator(Loader& loader) : loader_(&loader), batch_(loader.next()) {}
    Batch& operator*() { return batch_; }
    void operator++() { batch_ = loader_->next(); }
    bool operator==(std::default_sentinel_t /*end*/) const { return !batch_.first.defined(); }

   private:
    Loader* loader_;
    Batch batch_;
  };

  Loader(Optimizer& optimizer, ::torch::Tensor inputs, ::torch::Tensor targets, SamplerOptions options);

  Iterator begin() { return Iterator(*this); }
  static std::default_sentinel_t end() { return {}; }
  /// Epochs finished, those before a resume included.
  [[nodiscard]] std::int64_t epoch() const { return sampler_->position().epoch; }

 private:
  static SamplerOptions fitted(const Optimizer& optimizer, const ::torch::Tensor& inputs, SamplerOptions options);
  Batch next();

  Optimizer* optimizer_;
  Sampler* sampler_;
  ::torch::Tensor inputs_;
  ::torch::Tensor targets_;
};

}  // namespace covey::torch
