#pragma once

#include <array>
#include <string_view>

#include "covey/optimizers.h"

namespace covey {

/// A rule keeps up to this many numbers of state for each weight.
constexpr std::size_t kStateSlots = 3;

/// PyTorch's name for what `rule` keeps in each slot; empty for a slot that it does not use.
std::array<std::string_view, kStateSlots> state_names(const Rule& rule);

/// Refuses the settings that torch.optim refuses.
void validate(const Rule& rule);

}  // namespace covey
