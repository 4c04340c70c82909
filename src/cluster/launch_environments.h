#pragma once

#include "cluster/console.h"
#include "cluster/launch_placement.h"
#include "covey/error.h"

namespace covey::cluster {

struct PreparationFailed : Error {
  PreparationFailed(const std::string& message, int exit_status) : Error(message), status(exit_status) {}
  int status;
};

/// Gives each remote host that runs ranks its Python environment, all at once, and returns the interpreters by host. If
/// one host fails, it shows that one's errors and throws.
std::map<std::string, std::string> prepare_environments(const Launch& job, const LaunchPlacement& placement,
                                                        Console& console, const net::Interrupt& interrupt);

}  // namespace covey::cluster
