#pragma once

#include "step/owner.h"
#include "worker/local_gradients.h"

namespace covey {

/// Whoever sums and updates in a synchronous step: the workers themselves, or servers. What takes `Contributions` is
/// collective, and comes after a swap of reports.
class Owners {
 public:
  virtual ~Owners() = default;

  /// Adds to this worker's report, before each swap.
  virtual void describe(Report& /*own*/, std::span<const std::uint8_t> /*forms*/, std::span<const Rule> /*rules*/) {}
  /// After each swap.
  virtual void hear(std::span<const Report> /*reports*/, std::span<const std::span<const std::uint8_t>> /*forms*/) {}
  /// Writes the combined gradients to every worker's arena.
  virtual void publish_gradients(const Contributions& from) = 0;
  /// update() must follow.
  virtual double gradient_norm(const Contributions& from, std::span<const Rule> rules) = 0;
  virtual void update(const Contributions& from, std::span<const Rule> rules, double scale) = 0;
  virtual void end_step() {}
  /// Those of compression, after a load.
  virtual void forget_residuals() {}

  /// From now on the GPU itself skips an update whose gradient is not finite, and describe() does not wait to know.
  virtual void run_ahead() {}
  /// True, once, if it has skipped the last one. This must come before the next describe() and any use of state().
  virtual bool take_skip() { return false; }

  virtual OptimizerState& state() = 0;
  /// Of this worker's own last update, for the planner.
  [[nodiscard]] virtual double update_seconds() const { return 0; }

 protected:
  static bool is_updated(const Contributions& from, std::span<const Rule> rules, std::size_t parameter) {
    return rules[parameter].kind != Rule::Kind::none && Owner::is_used(from, parameter);
  }
};

/// As torch.nn.utils.clip_grad_norm_ has it.
inline double clipping_factor(double norm, double limit) { return std::min(1.0, limit / (norm + 1e-6)); }

/// All are collective.
std::unique_ptr<Owners> make_gpu_owners(Worker& worker, Compression compression);
std::unique_ptr<Owners> make_peer_owners(Worker& worker, bool overlap_forward);
std::unique_ptr<Owners> make_server_owners(Worker& worker, const LocalGradients& gradients,
                                           const ModelDescription& model, const TrainingOptions& options);

}  // namespace covey
