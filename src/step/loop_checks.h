#pragma once

#include "worker/habits.h"
#include "worker/report.h"
#include "worker/worker.h"

namespace covey {

/// Compares what the workers' loops do, and refuses or reports what one process would have done otherwise.
/// Each check depends on the reports alone, so all workers fail together.
class LoopChecks {
 public:
  LoopChecks(const Worker& worker, const Habits& habits) : worker_(worker), habits_(habits) {}

  /// Names the sampler that deals the loop's batches, or null. It must live until the next call.
  void use(const Sampler* sampler) { sampler_ = sampler; }
  /// Adds to this worker's report. `forms` are those of its gradients.
  void describe(Report& own, std::span<const std::uint8_t> forms) const;

  /// This runs before the workers' own gradients are combined with `weights`.
  void before_combining(std::span<const Report> reports, std::span<const double> weights);
  /// This runs when only some workers have made another backward pass since the gradients were combined.
  void before_adding_to_combined(std::span<const Report> reports) const;
  void before_looking_back(std::span<const Report> reports, std::span<const double> weights) const;
  void before_step(std::span<const Report> reports, std::int64_t step);
  /// Returns the worker whose edits to the combined gradients all must adopt, or nothing if all made the same edits.
  /// Workers that each run the same update need the same bits; others may differ in rounding.
  std::optional<int> gradient_editor(std::span<const Report> reports, bool needs_same_bits);

 private:
  /// Fails if two workers with this intent are at different batches.
  void compare_batches(std::span<const Report> reports, Intent intent) const;
  [[nodiscard]] std::string names(std::pair<int, int> ranks) const;
  [[nodiscard]] const std::string& parameter_name(std::uint64_t parameter) const;
  /// Logs on rank 0 and sets `said`, unless that is set already.
  template <class... Parts>
  void say_once(bool& said, const Parts&... parts) const;

  const Worker& worker_;
  const Habits& habits_;
  const Sampler* sampler_ = nullptr;
  bool some_were_stepping_ = false;  // Some workers wanted to step when the gradients were last combined.
  bool compared_rows_ = false;
  bool told_of_seed_ = false;
  bool told_of_leftovers_ = false;
  bool told_of_gradient_edits_ = false;
};

}  // namespace covey
