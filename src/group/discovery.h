#pragma once

#include "base/environment.h"
#include "covey/group.h"
#include "net/socket.h"

namespace covey {

constexpr int kMaxRanks = 4096;

/// Names a file that a rank writes to when it fails through another rank's fault.
constexpr const char* kVictimFileVariable = "COVEY_VICTIM_FILE";

/// Works out this process's rank, its peers and its settings from the variables that its launcher set.
GroupOptions discover(const Environment& environment);
/// Reads only Covey's own settings, for a caller that knows its rank and peers by other means.
GroupOptions discover_settings(const Environment& environment);

/// Returns COVEY_KEY or the content of COVEY_KEY_FILE, or an empty string if neither is set.
std::string key_from(const Environment& environment);
/// Reads a boolean variable. One that is not set is false.
bool is_on(const Environment& environment, const std::string& name);
net::PortRange ports_from(const Environment& environment);

/// Splits "host:port" or "[v6 address]:port" into `options`. `source` names it in errors.
void set_endpoint(std::string_view endpoint, const std::string& source, GroupOptions& options);

/// Reads the JSON of TF_CONFIG or CLUSTER_SPEC, named by `variable`. False if it describes no cluster.
bool read_cluster_description(const std::string& variable, const std::string& text, GroupOptions& options);

}  // namespace covey
