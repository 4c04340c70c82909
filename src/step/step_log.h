#pragma once

#include "group/communicator.h"
#include "worker/report.h"

namespace covey {

/// Tells the user, on rank 0, of steps that did not go as usual. After the first few it tells of fewer and fewer.
class StepLog {
 public:
  StepLog(const Communicator& communicator, bool has_local_batch_norm)
      : communicator_(communicator), warns_of_batch_norm_(has_local_batch_norm) {}

  /// Comes before the workers' own gradients are combined with `weights`. With `looked`, the loop has read the combined
  /// gradients in this step.
  void review(std::int64_t step, std::span<const Report> reports, std::span<const double> weights, bool looked);
  /// For an update that this worker's GPU has skipped by itself.
  void note_skip(std::int64_t step);

 private:
  void note(std::int64_t step, const std::string& what);

  const Communicator& communicator_;
  bool warns_of_batch_norm_;
  std::int64_t noted_ = 0;
};

}  // namespace covey
