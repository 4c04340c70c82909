#pragma once

#include <array>
#include <string_view>
#include <utility>

#include "covey/optimizers.h"

namespace covey {

/// A rule keeps up to this many numbers of state for each weight.
constexpr std::size_t kStateSlots = 3;

/// Every setting of a rule, under PyTorch's name.
inline constexpr std::array<std::pair<const char*, double Rule::*>, 10> kRuleNumbers = {
    {{"lr", &Rule::lr},
     {"weight_decay", &Rule::weight_decay},
     {"momentum", &Rule::momentum},
     {"dampening", &Rule::dampening},
     {"beta1", &Rule::beta1},
     {"beta2", &Rule::beta2},
     {"alpha", &Rule::alpha},
     {"eps", &Rule::eps},
     {"lr_decay", &Rule::lr_decay},
     {"initial_accumulator_value", &Rule::initial_accumulator_value}}};
inline constexpr std::array<std::pair<const char*, bool Rule::*>, 4> kRuleFlags = {{{"nesterov", &Rule::nesterov},
                                                                                    {"amsgrad", &Rule::amsgrad},
                                                                                    {"centered", &Rule::centered},
                                                                                    {"maximize", &Rule::maximize}}};

/// Returns PyTorch's name for what `rule` keeps in each slot. The name is empty for an unused slot.
std::array<std::string_view, kStateSlots> state_names(const Rule& rule);

/// Refuses the settings that torch.optim refuses.
void validate(const Rule& rule);

}  // namespace covey
