#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace covey {

/// How the workers' gradients become one.
enum class Combine : std::uint8_t {
  mean,  ///< Weighted by each worker's samples: what one process would compute on the global batch.
  sum,
  min,
  max,
  best  ///< The gradient of the worker with the lowest loss.
};

Combine parse_combine(std::string_view name);

struct TrainingOptions {
  std::string strategy = "auto";
  Combine combine = Combine::mean;
  double clip_norm = 0;  ///< The combined gradient's norm is cut to this; 0 for no clipping.
  bool sync_batch_norm = false;
  std::vector<double> shares;  ///< Each worker's part of every batch and of the update, in any unit; equal if empty.
};

/// The same on every worker.
struct StepResult {
  bool committed = true;     ///< False if the step will be redone.
  bool applied = true;       ///< False if all workers skipped the update: a gradient was not finite, or there was none.
  bool stop = false;         ///< Some worker was asked to stop.
  double samples = 0;        ///< Over all workers.
  double loss = 0;           ///< The weighted mean of the losses given to step(); NaN without them.
  double gradient_norm = 0;  ///< Before clipping; NaN without `clip_norm`.
};

}  // namespace covey
