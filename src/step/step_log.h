#pragma once

#include "group/communicator.h"
#include "worker/report.h"

namespace covey {

/// Logs unusual steps on rank 0. After the first few it logs fewer and fewer of them.
class StepLog {
 public:
  StepLog(const Communicator& communicator, bool has_local_batch_norm)
      : communicator_(communicator), warns_of_batch_norm_(has_local_batch_norm) {}

  /// This runs before the workers' own gradients are combined with `weights`. With `looked`, the loop has read the
  /// combined gradients in this step.
  void review(std::int64_t step, std::span<const Report> reports, std::span<const double> weights, bool looked);
  /// Logs an update that this worker's GPU has skipped by itself.
  void note_skip(std::int64_t step);

 private:
  void note(std::int64_t step, const std::string& what);

  const Communicator& communicator_;
  bool warns_of_batch_norm_;
  std::int64_t noted_ = 0;
};

}  // namespace covey
