#pragma once

#include <functional>

#include "pipeline/workload.h"

namespace covey::pipeline {

using RankNames = std::function<std::string(int rank)>;

/// Says which worker runs which blocks.
std::string in_words(const Workload& workload, const Stages& stages, const RankNames& name);

/// Returns the ranks that no pipeline has.
std::vector<int> idle_ranks(const Workload& workload, const Stages& stages);

}  // namespace covey::pipeline
