#pragma once

#include <map>
#include <string>

namespace covey::cluster {

/// Among a submitted job's variables, it shows each worker all of the job's GPUs on its node.
constexpr const char* kNoPinVariable = "COVEY_NO_PIN";

/// How far a variable of Covey's or NCCL's reaches from the shell that starts a job.
enum class Scope {
  job,     ///< Every worker, under `covey run` and `covey submit`. So does any that is not listed otherwise.
  launch,  ///< Every worker of `covey run`. In a cluster it is the agents' to set.
  host,    ///< The same, but for workers whose host sets its own.
  process  ///< Nobody else.
};

/// This process's variables of that scope.
std::map<std::string, std::string> settings_of(Scope scope);

}  // namespace covey::cluster
