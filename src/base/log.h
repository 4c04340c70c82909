#pragma once

#include <string>

#include "base/text.h"

namespace covey {

/// Writes "covey: MESSAGE" to standard error in one piece, so that lines of different threads never mix.
void log_line(const std::string& message);

template <class... Parts>
void log(const Parts&... parts) {
  log_line(cat(parts...));
}

}  // namespace covey
