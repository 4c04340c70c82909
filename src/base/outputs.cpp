#include "base/outputs.h"

#include <fstream>

#include "base/environment.h"

namespace covey {

void report_output(const std::filesystem::path& folder) {
  if (const auto file = get_variable(kOutputsFileVariable))
    std::ofstream(*file, std::ios::app) << std::filesystem::absolute(folder).string() + "\n";
}

}  // namespace covey
