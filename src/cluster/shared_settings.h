#pragma once

#include <map>
#include <string>

namespace covey::cluster {

/// If a submitted job sets this variable, each worker sees all of the job's GPUs on its node.
constexpr const char* kNoPinVariable = "COVEY_NO_PIN";

/// Says which processes inherit a Covey or NCCL variable from the shell that starts a job.
enum class Scope {
  job,     ///< Every worker, under `covey run` and `covey submit`. This is the default.
  launch,  ///< Every worker of `covey run`. In a cluster, the agents set it.
  host,    ///< Like `launch`, but a host's own value takes precedence.
  process  ///< No other process.
};

/// This process's variables of that scope.
std::map<std::string, std::string> settings_of(Scope scope);

}  // namespace covey::cluster
