#pragma once

#include <cstdint>
#include <limits>
#include <optional>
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

/// Lossy compression of what workers send, with error feedback: each sender adds what it dropped to its next message.
enum class Compression : std::uint8_t {
  none,
  bfloat16,
  int8,
  powersgd  ///< Each weight matrix's gradient travels as two factors of rank `compression_rank`.
};

Compression parse_compression(std::string_view name);

/// As a `staleness`, it lets workers run any number of steps apart.
constexpr std::int64_t kUnbounded = std::numeric_limits<std::int64_t>::max();

struct TrainingOptions {
  std::string strategy = "auto";
  Combine combine = Combine::mean;
  double clip_norm = 0;  ///< The combined gradient's norm is cut to this; 0 for no clipping.
  bool sync_batch_norm = false;
  std::vector<double> shares;  ///< Each worker's part of every batch and of the update, in any unit; by speed if empty.
  std::string mesh;            ///< Named axes over the workers, such as "data:2,model:2".
  /// Pairs of a layer's name, which may hold `*`, and its choice, such as "columns". A layout replaces the planner.
  std::vector<std::pair<std::string, std::string>> layout;
  Compression compression = Compression::none;

  // Those down to `dp_epsilon` are for some strategies, and others refuse them. docs/strategies.md has the defaults.
  std::optional<std::string> servers;          ///< Whether servers run "beside" the workers or "apart".
  std::optional<std::int64_t> group_size;      ///< This many consecutive ranks step together as one worker.
  std::optional<std::int64_t> staleness;       ///< How many steps a worker may be ahead of the slowest.
  std::optional<std::int64_t> backup_workers;  ///< How many of the slowest workers a step does not wait for.
  std::optional<std::int64_t> n_fetch;
  std::optional<std::int64_t> n_push;
  std::optional<std::int64_t> warm_start;      ///< Steps that the first worker takes alone.
  std::optional<double> server_lr;             ///< The learning rate of Downpour's Adagrad.
  std::optional<std::int64_t> exchange_every;  ///< Steps between exchanges; 0 for as often as the link allows.
  std::optional<std::int64_t> local_steps;
  std::optional<std::int64_t> fragments;
  std::optional<std::int64_t> overlap_steps;  ///< How many steps a fragment's exchange may take.
  std::optional<double> outer_lr;
  std::optional<double> outer_momentum;
  std::optional<double> client_fraction;
  std::optional<double> round_seconds;   ///< The longest that a round waits for a client.
  std::optional<std::int64_t> listen;    ///< The port on which a chief waits for clients from outside its job.
  std::optional<std::int64_t> clients;   ///< How many clients the chief waits for, itself included.
  std::optional<std::string> chief;      ///< The chief's "HOST:PORT", which an outside client sets.
  std::optional<std::string> agreement;  ///< Any text that all clients must have alike, such as their classes' names.
  std::optional<double> dp_clip;         ///< The norm to which each client's change is cut.
  std::optional<double> dp_noise;        ///< The noise's standard deviation, in units of `dp_clip`.
  std::optional<double> dp_delta;
  std::optional<double> dp_epsilon;  ///< The privacy budget.

  std::string out;  ///< The folder in which rank 0 records the run, for `covey report`; by default COVEY_OUT, or none.
  bool trace = false;  ///< Adds a timeline of all workers. COVEY_TRACE does so too.
  /// Pairs of a buffer's name, which may hold `*`, and the rule that merges the workers' changes to it after a step:
  /// "mean", "sum" (of the changes, for a count), "min", "max" or "first". A later entry wins.
  std::vector<std::pair<std::string, std::string>> buffers;
  std::optional<std::int64_t> compression_rank;  ///< The rank of `powersgd`'s factors; by default 8.
};

/// How a recorded run has gone in the last few seconds.
struct Pace {
  double waiting = 0;   ///< The share of the workers' time in which they did not compute.
  std::string laggard;  ///< The worker that holds the others up, if one does.
};

/// The outcome of a step, which is the same on all workers that step together.
struct StepResult {
  bool committed = true;     ///< False if the step will be redone.
  bool applied = true;       ///< False if all workers skipped the update: a gradient was not finite, or there was none.
  bool stop = false;         ///< Some worker was asked to stop.
  double samples = 0;        ///< The number of samples over all workers.
  double loss = 0;           ///< The weighted mean of the losses given to step(); NaN without them.
  double gradient_norm = 0;  ///< The norm before clipping; NaN without `clip_norm`.
  bool planned = false;      ///< The planner chose its plan in this step.
  bool late = false;         ///< The gradient was not applied, since the weights had moved on.
  bool exhausted = false;    ///< The privacy budget is spent, and no step changes the weights any more.
};

}  // namespace covey
