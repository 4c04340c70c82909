#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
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

/// A lossy form for gradients and weight changes between workers. What it drops is added to the next step's.
enum class Compression : std::uint8_t { none, bfloat16, int8 };

Compression parse_compression(std::string_view name);

struct TrainingOptions {
  std::string strategy = "auto";
  Combine combine = Combine::mean;
  double clip_norm = 0;  ///< The combined gradient's norm is cut to this; 0 for no clipping.
  bool sync_batch_norm = false;
  std::vector<double> shares;  ///< Each worker's part of every batch and of the update, in any unit; by speed if empty.
  std::string mesh;            ///< Named axes over the workers, such as "data:2,model:2".
  /// Layers' names, which may hold `*`, each with its choice, such as "columns". It takes the planner's place.
  std::vector<std::pair<std::string, std::string>> layout;
  Compression compression = Compression::none;
};

/// The same on every worker.
struct StepResult {
  bool committed = true;     ///< False if the step will be redone.
  bool applied = true;       ///< False if all workers skipped the update: a gradient was not finite, or there was none.
  bool stop = false;         ///< Some worker was asked to stop.
  double samples = 0;        ///< Over all workers.
  double loss = 0;           ///< The weighted mean of the losses given to step(); NaN without them.
  double gradient_norm = 0;  ///< Before clipping; NaN without `clip_norm`.
  bool planned = false;      ///< The planner has just chosen.
};

}  // namespace covey
