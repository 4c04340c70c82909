#pragma once

#include <cstdint>
#include <span>

/// The order in which a stage works. The adapters and the planner's simulation both ask this one pure function.
namespace covey::pipeline {

/// A piece of one micro-batch's work, whose input has arrived.
struct Task {
  /// Earlier kinds go first, since more of the pipeline waits for them.
  enum class Kind : std::uint8_t {
    start,  ///< The driver begins a micro-batch.
    forward,
    backward,      ///< It computes the gradient of a stage's input, and puts those of the weights off.
    last_backward  ///< The driver ends a micro-batch. No other stage waits for this.
  };

  Kind kind = Kind::start;
  int micro_batch = 0;
};

/// What memory allows.
struct Limits {
  int in_flight = 1;          ///< How many micro-batches may have begun and not ended.
  double deferred_bytes = 0;  ///< The size of the factors that a stage may keep for weight gradients that it puts off.
};

/// What a stage has begun and not finished.
struct Backlog {
  int in_flight = 0;  ///< Only the driver counts these.
  double deferred_bytes = 0;
};

constexpr int kWeightGradient = -1;
constexpr int kWait = -2;

/// Returns the index of the task to run, or `kWeightGradient`, or `kWait`. As in Zero Bubble, a stage computes weight
/// gradients only when it would otherwise wait, or when their factors fill its memory.
int next_task(std::span<const Task> ready, const Backlog& backlog, const Limits& limits);

}  // namespace covey::pipeline
