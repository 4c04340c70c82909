#pragma once

#include "gpu/gpu_arena.h"
#include "step/owners.h"
#include "strategy/strategy.h"

namespace covey {

/// Makes a strategy for a model in the host's memory.
using MakeOnHost = std::function<std::unique_ptr<Strategy>(const ModelDescription&)>;

/// Collective. A resident model steps on the GPU. Any other is staged: the strategy that `make` makes trains a copy of
/// it on the host, and the result keeps the two alike.
std::unique_ptr<Strategy> make_on_gpu(const Group& group, const ModelDescription& model, const Configuration& config,
                                      std::shared_ptr<GpuArena> twin, const MakeOnHost& make);

/// Collective. Makes the owners of a resident model.
std::unique_ptr<Owners> make_gpu_owners(Worker& worker, Compression compression);

}  // namespace covey
