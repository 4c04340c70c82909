#pragma once

#include <filesystem>

namespace covey {

/// Names a file of the launcher's, to which a worker appends the folders that hold its work, one a line.
constexpr const char* kOutputsFileVariable = "COVEY_OUTPUTS_FILE";

/// Tells `covey run` that this process keeps a checkpoint or a record in `folder`, so that it is fetched from a remote
/// host when the job ends. Under any other launcher it does nothing.
void report_output(const std::filesystem::path& folder);

}  // namespace covey
