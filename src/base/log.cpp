#include "base/log.h"

#include <iostream>

namespace covey {

void log_line(const std::string& message) { std::cerr << "covey: " + message + "\n"; }

}  // namespace covey
