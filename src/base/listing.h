#pragma once

#include <span>
#include <string>

#include "base/text.h"

namespace covey {

/// Lists at most `most` of the names in a message: "a, b and 3 more".
inline std::string some_of(std::span<const std::string> names, std::size_t most) {
  return names.size() > most ? cat(join(names.first(most)), " and ", names.size() - most, " more") : join(names);
}

}  // namespace covey
