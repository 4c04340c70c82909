#pragma once

#include <span>
#include <string>
#include <vector>

#include "covey/optimizers.h"

namespace covey {

/// Encodes rules as bytes without padding, so that they can be hashed or sent.
std::string encode_rules(std::span<const Rule> rules);
std::vector<Rule> decode_rules(std::string_view bytes, std::size_t count);

}  // namespace covey
