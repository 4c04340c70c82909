#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace covey::cli {

/// Logs if the command's Python script uses Trainer, Accelerate or Lightning without Covey's adapter for it. Such a
/// script need not import Covey at all, so only its text can tell. Relative paths are in `folder`.
void check_script(const std::vector<std::string>& command, const std::filesystem::path& folder);

}  // namespace covey::cli
