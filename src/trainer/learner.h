#pragma once

#include <memory>

#include "covey/group.h"
#include "covey/plan.h"
#include "trainer/encoding.h"

namespace covey::trainer {

/// A job's model and its optimizer. All that needs LibTorch is behind this, so the rest compiles in seconds.
class Learner {
 public:
  /// The layers' shapes must have been fitted. `encoding` must outlive this.
  Learner(const ModelPlan& plan, const Encoding& encoding, std::uint64_t seed, Processor processor = Processor::cpu);
  ~Learner();

  /// Collective. The sampler counts positions in the training split.
  const Sampler& distribute(const Group& group, const JobFile& job, std::int64_t samples);
  std::optional<Share> next_share();
  /// Adds the gradient of the mean loss, times `weight`, and returns that mean.
  double backward(const Split& split, std::span<const std::int64_t> positions, double weight,
                  std::uint64_t dropout_seed);
  /// Whether backward() is collective and returns the mean over the global batch, since the job may have a pipeline.
  [[nodiscard]] bool is_pipelined() const;
  StepResult step(double loss);
  /// These three forward to the optimizer's methods of the same names, for an elastic job.
  void track(std::function<std::string()> save, std::function<void(const std::string&)> restore);
  bool catch_up();
  void step_split_layers();
  /// Collective: all workers come to the same weights. Returns whether any was asked to stop.
  bool join();
  [[nodiscard]] double epsilon() const;
  void log(std::string_view name, double value);
  [[nodiscard]] Pace pace() const;
  [[nodiscard]] PlanSummary plan(const std::optional<Cluster>& what_if, const PlanChanges& changes = {}) const;
  /// Collective. Ends the optimizer, so that the model can be distributed anew.
  void leave();
  [[nodiscard]] std::int64_t steps() const;
  [[nodiscard]] double learning_rate() const;

  /// The outputs for these samples of the file, one after the other, with dropout off.
  std::vector<float> infer(const Samples& samples, std::span<const std::int64_t> indices);
  [[nodiscard]] std::int64_t parameters() const;

  void save(const std::filesystem::path& folder, const std::string& extra);
  void load(const std::filesystem::path& folder);
  /// For a model that is not being trained.
  void load_weights(const std::filesystem::path& folder);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace covey::trainer
