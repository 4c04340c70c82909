#pragma once

#include <functional>
#include <optional>
#include <string>

namespace covey {

/// Looks a variable up. A value, not the process's own table, so that discovery is a pure function.
using Environment = std::function<std::optional<std::string>(const std::string& name)>;

/// The process's variable; an empty one counts as unset.
std::optional<std::string> get_variable(const std::string& name);

}  // namespace covey
