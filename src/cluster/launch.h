#pragma once

#include <map>
#include <string>
#include <vector>

namespace covey::cluster {

/// The options of `covey run`, and of the other verbs that start workers.
struct Launch {
  std::vector<std::string> command;
  int workers = 0;  ///< 0: one for each host.
  std::vector<std::string> hosts;
  int servers = 0;
  std::vector<std::string> server_hosts;  ///< By default the servers take turns on the workers' hosts.
  int min_workers = 0;                    ///< 0: all.
  /// It counts restarts of each worker and server if there is a minimum, or else of the whole job.
  int restarts = 3;
  std::string sync;  ///< A folder to copy to every host and to run in.
  std::string out;   ///< The run's folder, if the command names it and COVEY_OUT does not.
  std::map<std::string, std::string> variables;
  std::map<std::string, std::string> announced;  ///< By host, the HOST[:PORT] at which the others reach it.
  bool uses_host_python = false;
  int port = 0;  ///< Of the rendezvous; 0 for any free one.
  bool pin = true;
  bool prefixed = true;
  double grace = 30;  ///< Seconds between SIGTERM and SIGKILL.
};

}  // namespace covey::cluster
