#pragma once

#include "strategy/strategy.h"

namespace covey {

/// Collective. What `make` gives, with a record of its run if the options or the environment ask for one. Of several
/// optimizers, the first has it.
std::unique_ptr<Strategy> recorded(const Group& group, const ModelDescription& model, const TrainingOptions& options,
                                   const std::function<std::unique_ptr<Strategy>()>& make);

}  // namespace covey
