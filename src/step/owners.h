#pragma once

#include "config/resolve.h"
#include "worker/local_gradients.h"

namespace covey {

/// Whoever sums and updates in a synchronous step: the workers themselves, their GPUs, or servers. The methods are in
/// the order of a step. Those that take `Contributions` are collective.
class Owners {
 public:
  virtual ~Owners() = default;

  /// Starts this worker's gradient on its way. A later call in the same step replaces an earlier one.
  virtual void send(std::size_t parameter) = 0;
  /// Adds to this worker's report, before each swap of reports.
  virtual void describe(Report& /*own*/, std::span<const std::uint8_t> /*forms*/, std::span<const Rule> /*rules*/) {}
  /// This is called after each swap of reports. Its arguments stay valid until the next swap.
  virtual void hear(std::span<const Report> /*reports*/, std::span<const std::span<const std::uint8_t>> /*forms*/) {}

  /// Writes the combined gradients to every worker's arena, for a loop that reads them.
  virtual void publish_gradients(const Contributions& from) = 0;

  /// The workers will apply these gradients, which have not been combined yet.
  virtual void commit(const Contributions& /*from*/) {}
  /// Returns the norm of the combined gradient. update() must follow.
  virtual double gradient_norm(const Contributions& from, std::span<const Rule> rules) = 0;
  virtual void update(const Contributions& from, std::span<const Rule> rules, double scale) = 0;
  virtual void end_step() {}
  /// Forgets what was kept from earlier steps, since a checkpoint has replaced the weights.
  virtual void reset() {}

  /// From now on the GPU itself skips an update whose gradient is not finite, and describe() does not wait to know.
  virtual void run_ahead() {}
  /// Returns true, once, if the GPU skipped the last update. Call it before the next describe() and any use of state().
  virtual bool take_skip() { return false; }

  virtual OptimizerState& state() = 0;
  /// How long this worker's part of the last update took, for the planner.
  [[nodiscard]] virtual double update_seconds() const { return 0; }

 protected:
  static bool is_updated(const Contributions& from, std::span<const Rule> rules, std::size_t parameter) {
    return rules[parameter].kind != Rule::Kind::none && from.is_used(parameter);
  }
};

/// This is the formula of torch.nn.utils.clip_grad_norm_.
inline double clipping_factor(double norm, double limit) { return std::min(1.0, limit / (norm + 1e-6)); }

/// Both are collective.
std::unique_ptr<Owners> make_peer_owners(Worker& worker, bool overlap_forward);
std::unique_ptr<Owners> make_server_owners(Worker& worker, const LocalGradients& gradients,
                                           const ModelDescription& model, const TrainingOptions& options);

}  // namespace covey
