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

  /// The sampler that deals the loop's batches, or null. It must live until the next call.
  void use(const Sampler* sampler) { sampler_ = sampler; }
  /// Adds to this worker's report. `forms` are those of its gradients.
  void describe(Report& own, std::span<const std::uint8_t> forms) const;

  /// Before the workers' own gradients are combined, with the `weights` that they will get.
  void before_combining(std::span<const Report> reports, std::span<const double> weights);
  /// When only some workers have made another pass since then.
  void before_adding_to_combined(std::span<const Report> reports) const;
  void before_looking_back(std::span<const Report> reports, std::span<const double> weights) const;
  void before_step(std::span<const Report> reports, std::int64_t step);
  /// The worker whose changes to the combined gradients all must take, unless all have made the same ones.
  /// Workers that each run the same update need the same bits, and others may differ in rounding.
  std::optional<int> gradient_editor(std::span<const Report> reports, bool needs_same_bits);

 private:
  /// Among the workers that have this intent.
  void compare_batches(std::span<const Report> reports, Intent intent) const;
  [[nodiscard]] std::string names(std::pair<int, int> ranks) const;
  [[nodiscard]] const std::string& parameter_name(std::uint64_t parameter) const;
  /// Rank 0 logs it, unless it has been `said`.
  template <class... Parts>
  void say_once(bool& said, const Parts&... parts) const;

  const Worker& worker_;
  const Habits& habits_;
  const Sampler* sampler_ = nullptr;
  bool some_were_stepping_ = false;  // When the gradients were last combined.
  bool compared_rows_ = false;
  bool told_of_seed_ = false;
  bool told_of_leftovers_ = false;
  bool told_of_gradient_edits_ = false;
};

}  // namespace covey
