#pragma once

#include "strategy/strategy.h"

namespace covey {

/// Collective. Returns the strategy that `make` gives, wrapped in a recorder if the options or the environment ask for
/// a record. Of several optimizers, only the first is recorded.
std::unique_ptr<Strategy> recorded(const Group& group, const ModelDescription& model, const TrainingOptions& options,
                                   const std::function<std::unique_ptr<Strategy>()>& make);

}  // namespace covey
