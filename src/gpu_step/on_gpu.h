#pragma once

#include "strategy/strategy.h"

namespace covey {

using MakeStrategy = std::function<std::unique_ptr<Strategy>(const ModelDescription&, const TrainingOptions&)>;

/// Collective. `make` is given a model in the host's memory, and options that every worker's device allows. If the
/// model is on a GPU, the result keeps the two in step.
std::unique_ptr<Strategy> on_its_device(const Group& group, const ModelDescription& model,
                                        const TrainingOptions& options, const MakeStrategy& make);

}  // namespace covey
