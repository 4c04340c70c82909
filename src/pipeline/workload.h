#pragma once

#include <string>
#include <vector>

#include "pipeline/schedule.h"
#include "plan/profile.h"

/// Pipeline parallelism. Stage 0 is the *driver*: it runs the caller's function on each micro-batch, and has both ends
/// of the model. The other stages are *holders*, each of which has a run of the model's blocks.
namespace covey::pipeline {

/// A stretch of the forward pass: a block, half of one, or the code between two. Times and bytes are for one row, on a
/// worker of speed 1.
struct Unit {
  std::string name;
  std::vector<std::size_t> parameters;  ///< The driver has all those that no unit names.
  double seconds = 0;                   ///< The time of its forward pass.
  double input_bytes = 0;               ///< What a cut before it sends.
  double activation_bytes = 0;          ///< What its forward pass keeps for the backward pass.
  bool is_movable = false;              ///< A holder can run it.
  bool may_begin_stage = true;
  bool is_second_half =
      false;  ///< A cut before it lies inside a block, from where the pass cannot go back to the driver.
  bool is_recomputed = false;  ///< It runs under activation checkpointing.

  // The core fills these in.
  double weight_bytes = 0;
  double trained_bytes = 0;
  double trained_weights = 0;
};

/// All that the planner of pipelines knows.
struct Workload {
  std::vector<Unit> units;  ///< The first and the last are not movable.
  std::vector<plan::Machine> machines;
  double rows = 1;       ///< The rows of the global batch.
  double row_bytes = 0;  ///< The size of one of them.
  /// A pass takes as long as this many more rows would, since it reads all weights however few its rows are.
  double overhead_rows = 0;
  double state_slots = 2;
  bool keeps_all_weights = false;  ///< Every worker has the weights of the other stages too.
  bool couples_rows = false;       ///< The batch must not be divided into micro-batches, as with batch norm.
  /// Unless this is empty, it gives the ranks of each pipeline by stage, and the planner chooses only the cuts.
  std::vector<std::vector<int>> fixed_pipelines;
};

/// Who computes what.
struct Stages {
  std::vector<std::vector<int>> pipelines;  ///< The ranks of each pipeline, by stage. Any other rank sits idle.
  std::vector<int> of_unit;                 ///< Each unit's stage.
  int micro_batches = 1;                    ///< How many each pipeline makes of its rows.
  Limits limits;
  bool gathers_rows = false;  ///< Loaders should deal all rows to the drivers, since sending them there takes long.
};

}  // namespace covey::pipeline
