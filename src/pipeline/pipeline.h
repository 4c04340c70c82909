#pragma once

#include "pipeline/mailbox.h"
#include "pipeline/stage_planner.h"

namespace covey {

/// The core's part in forward_backward(). The adapter runs the passes that the planner gives this worker.
///
/// While a pipeline runs, every worker has the same weight in the step, whatever its rows. So the adapter leaves
/// gradients in the arena that are the number of workers times too large.
class Pipeline {
 public:
  /// What all workers know of a gradient without fetching it.
  struct GradientNorm {
    bool exists = false;
    std::optional<double> norm;  ///< It is not known if several workers have parts of the gradient.
  };

  Pipeline(Worker& worker, LocalGradients& gradients, Tuner& tuner, const Configuration& config,
           const std::vector<Rule>& rules);

  pipeline::StagePlanner& planner() { return planner_; }
  [[nodiscard]] const pipeline::StagePlanner& planner() const { return planner_; }
  /// The workers of this step. In an elastic job they are those of its generation.
  [[nodiscard]] const Group& group() const { return worker_.group; }

  /// Collective. Opens the mailbox of one call.
  std::unique_ptr<pipeline::Mailbox> open_mailbox();
  /// This worker has passed `rows` to a call of forward_backward(), in which it has computed for `seconds`.
  void count_call(double rows, double seconds);
  /// Returns how many calls this step has had.
  [[nodiscard]] std::int64_t calls() const { return static_cast<std::int64_t>(calls_); }
  [[nodiscard]] double seconds_waited() const { return worker_.communicator->engine().seconds_waited(); }
  /// Collective, after a call's passes. Returns each global gradient's norm, so that clipping needs no traffic.
  std::vector<GradientNorm> share_norms();
  /// The loop has multiplied a gradient by `factor`, and the adapter has done that where the gradient is.
  void note_scaling(std::size_t parameter, double factor);

  [[nodiscard]] bool is_staged(std::size_t parameter) const { return worker_.now().holding(parameter).is_staged(); }
  [[nodiscard]] bool holds(std::size_t parameter) const;
  /// Makes this worker's copy of a staged parameter current, for code outside the pipeline's passes.
  void lend(std::size_t parameter);
  void release(std::size_t parameter) { worker_.now().staged.release(parameter); }
  /// Throws if no worker can hold the whole model, which is what the loop would need in order to do `what`.
  void refuse_if_too_large(std::string_view what) const;

  // The step calls the rest.
  void describe(Report& own) const { own.scalings = scalings_; }
  void check_attendance(std::span<const Report> reports) const;
  void check_scalings(std::span<const Report> reports) const;
  /// Collective. Returns true if there is a new plan.
  bool after_step(std::span<const Report> reports);

 private:
  Worker& worker_;
  LocalGradients& gradients_;
  pipeline::StagePlanner planner_;
  std::uint64_t mailboxes_ = 0;
  std::uint64_t scalings_ = 0;
  // These three are sums over this step's calls.
  double calls_ = 0;
  double rows_ = 0;
  double seconds_ = 0;
};

}  // namespace covey
