#include "base/environment.h"

#include <cstdlib>

#include "base/text.h"

namespace covey {

std::optional<std::string> get_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || trim(value).empty()) return std::nullopt;
  return value;
}

}  // namespace covey
