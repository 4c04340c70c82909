#pragma once

#include "strategy/strategy.h"

namespace covey {

/// Collective. Every worker starts from rank 0's weights and buffers. A `ps` task serves them instead, and then ends.
std::unique_ptr<Strategy> make_strategy(const Group& group, const ModelDescription& model,
                                        const TrainingOptions& options);

}  // namespace covey
