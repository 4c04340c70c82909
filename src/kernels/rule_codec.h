#pragma once

#include <span>
#include <string>
#include <vector>

#include "covey/optimizers.h"

namespace covey {

/// Rules as bytes without padding, to be hashed or sent.
std::string encode_rules(std::span<const Rule> rules);
std::vector<Rule> decode_rules(std::string_view bytes, std::size_t count);

}  // namespace covey
