#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/container/sequential.h>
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

/// A model as layers that each take the output of the one before, which is what a pipeline can cut.
struct Chain {
  struct Link {
    std::string name;
    std::function<::torch::Tensor(const ::torch::Tensor&)> forward;
    std::vector<::torch::Tensor> parameters;  ///< All those that `forward` uses.
  };

  Chain() = default;
  /// The modules must each take and return one tensor.
  Chain(::torch::nn::Sequential model);  // NOLINT(google-explicit-constructor)

  std::vector<Link> links;
};

/// Returns the mean loss of any of a batch's rows.
using Loss = std::function<::torch::Tensor(const ::torch::Tensor& outputs, const ::torch::Tensor& targets)>;
/// Returns how many samples that is a mean over, such as tokens.
using Count = std::function<double(const ::torch::Tensor& targets)>;

/// Which of the model's tensors a checkpoint holds.
enum class Saved : std::uint8_t {
  everything,
  only_trained  ///< A parameter that has been frozen and unchanged since distribute() is saved as its hash.
};

/// Combines the workers' gradients and updates every worker's weights. Made by distribute().
class Optimizer {
 public:
  struct State;

  /// While a NoSync lives, backward passes send nothing. It only saves traffic: gradients accumulate without it too.
  using NoSync = std::shared_ptr<void>;

  explicit Optimizer(std::shared_ptr<State> state);
  Optimizer(Optimizer&&) noexcept = default;
  Optimizer& operator=(Optimizer&&) = delete;
  /// Calls join(), unless an exception is unwinding.
  ~Optimizer();

  /// Collective. Adds the gradient of the global batch's mean loss, and returns that loss. Each worker passes its
  /// share, and Covey decides where the rows are computed, so the model may get a pipeline. Without `count`, the
  /// samples are the rows.
  double forward_backward(const Chain& model, const Loss& loss, const ::torch::Tensor& inputs,
                          const ::torch::Tensor& targets, const Count& count = {});
  /// Whether forward_backward() has given the job a pipeline, or may yet choose one.
  [[nodiscard]] bool may_pipeline() const;
  /// Returns with the new weights in place. `loss` is needed for Combine::best and for StepResult::loss.
  StepResult step(std::optional<double> loss = std::nullopt);
  void zero_grad();
  /// Updates the split layers alone, from the passes since their last update. Called after each of a step's backward
  /// passes, it gives them a smaller batch than the other layers, which is no longer what one process would compute.
  StepResult step_split_layers();
  /// Tells how each layer is exchanged and what a step should cost, in this job or on the cluster `what_if`, and with
  /// any `changes`. The planner chooses after the third step.
  [[nodiscard]] PlanSummary plan(const std::optional<Cluster>& what_if = std::nullopt,
                                 const PlanChanges& changes = {}) const;

  /// Declares that the next backward pass is a mean over this many samples. By default the sampler's rows count, and
  /// without a sampler all workers count equally. A second call within one step waits for the other workers.
  void set_samples(double samples);
  /// Replaces each parameter's grad(), which is this worker's own, with the combined gradient.
  void reduce_gradients();
  [[nodiscard]] NoSync no_sync();
  /// A worker that has no batches left calls this, to take part in the others' steps until all have called it. Under
  /// every strategy, all workers then have the same weights.
  void join();

  /// The rule may be changed between steps, if all workers change it alike.
  Rule& rule(std::size_t group = 0);
  /// Multiplies every learning rate by `schedule(steps())`.
  void set_schedule(std::function<double(std::int64_t)> schedule);
  /// Returns the learning rate that the next step will use.
  [[nodiscard]] double learning_rate(std::size_t group = 0) const;
  [[nodiscard]] std::int64_t steps() const;

  /// Makes the optimizer's sampler. Checkpoints hold its position, and its rows weight this worker's gradients.
  Sampler& use_sampler(std::int64_t samples, SamplerOptions options);
  /// Returns that sampler's next share, or nothing at the end of an epoch.
  std::optional<Share> next_share();

  /// Registers the loop's own state with an elastic job. What `save` returns before a step's first batch goes to
  /// `restore` if that step is redone, and on a worker that joins. Covey tracks the rules and the sampler itself.
  void track(std::function<std::string()> save, std::function<void(const std::string&)> restore);
  /// Restores an elastic job's current state, after a step that was not committed or on a worker that joins. Returns
  /// whether that was needed. next_share() does the same, but reports the end of each epoch that it skips.
  bool catch_up();

  /// Rank 0 writes the model, the optimizer's state, the sampler's position and the JSON `extra`; other ranks need not
  /// call it. A crash at any point leaves the folder's old checkpoint or the new one.
  void save(const std::filesystem::path& folder, const std::string& extra = "{}", Saved saved = Saved::everything);
  /// Collective. Returns the saved `extra`. Only rank 0 needs the folder.
  std::string load(const std::filesystem::path& folder);
  /// Collective. Calls load() if rank 0 finds a checkpoint in `folder`.
  std::optional<std::string> resume(const std::filesystem::path& folder);
  /// After any worker gets SIGTERM, the next step() saves to `folder` and ends every process with status 143.
  void save_on_sigterm(const std::filesystem::path& folder, Saved saved = Saved::everything);
  /// Makes StepResult::stop true on all workers.
  void request_stop();
  /// Tells whether the last step() or join() learned that some worker was asked to stop.
  [[nodiscard]] bool was_asked_to_stop() const;
  /// Adds rank 0's value, such as an accuracy, to the record of the run. With no record it does nothing.
  void log(std::string_view name, double value);
  /// The result is meaningful only on rank 0 of a recorded run.
  [[nodiscard]] Pace pace() const;
  /// Returns the privacy budget that private federated training has spent so far, and NaN for any other training.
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

/// These make meta layers, which take no memory until distribute(). Under `hybrid`, a worker gets only its shard.
::torch::nn::Linear unmade_linear(std::int64_t inputs, std::int64_t outputs, bool bias = true);
::torch::nn::Embedding unmade_embedding(std::int64_t rows, std::int64_t width);

/// Makes split and staged parameters whole until the next step. Operators on them do that themselves; torch::save() and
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
  /// Returns how many epochs are finished, including those before a resume.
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
