#pragma once

#include <functional>
#include <optional>
#include <string>

namespace covey {

/// Looks up an environment variable. Callers take it as an argument, so that tests can supply their own environment.
using Environment = std::function<std::optional<std::string>(const std::string& name)>;

/// Returns this process's environment variable. An empty one counts as unset.
std::optional<std::string> get_variable(const std::string& name);

}  // namespace covey
