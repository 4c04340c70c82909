#pragma once

#include "pipeline/workload.h"

namespace covey::pipeline {

/// What a step should cost. The vectors are by stage, for the pipeline that is worst off.
struct Prediction {
  double seconds = 0;
  double bytes = 0;            ///< What all workers together send to other hosts.
  std::vector<double> work;    ///< The seconds of the stage's passes, on a worker of speed 1.
  std::vector<double> memory;  ///< The bytes that the stage needs at its peak.
  double overflow = 0;         ///< The largest share by which a stage exceeds its worker's memory.
};

/// Returns the loosest limits under which the stages fit in their workers' memory, or else the tightest of all.
Limits limits_for(const Workload& workload, const Stages& stages);

/// Plays a step through under next_task(). It throws if that deadlocks.
Prediction simulate(const Workload& workload, const Stages& stages);

/// Returns the seconds that one worker of speed 1 needs for the passes over `rows` in one batch.
double seconds_of_passes(const Workload& workload, double rows);

}  // namespace covey::pipeline
