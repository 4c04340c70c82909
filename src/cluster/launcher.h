#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

namespace covey::cluster {

/// Variables that a launcher passes on to every host.
inline constexpr std::array kSharedSettings = {
    "COVEY_TIMEOUT", "COVEY_START_TIMEOUT", "COVEY_TRANSPORT", "COVEY_ALGORITHM", "COVEY_PORTS",
    "COVEY_SERVERS", "COVEY_TLS",           "COVEY_OUT",       "COVEY_TRACE",     "COVEY_NCCL"};

struct Launch {
  std::vector<std::string> command;
  int workers = 0;  ///< 0: one for each host.
  std::vector<std::string> hosts;
  int servers = 0;
  std::vector<std::string> server_hosts;  ///< By default the servers take turns on the workers' hosts.
  int min_workers = 0;                    ///< 0: all.
  int restarts = 3;                       ///< Of each worker and server, in a job that trains elastically.
  std::string sync;                       ///< A folder to copy to every host and to run in.
  std::map<std::string, std::string> variables;
  int port = 0;  ///< Of the rendezvous; 0 for any free one.
  bool pin = true;
  bool prefixed = true;
  double grace = 30;  ///< Seconds between SIGTERM and SIGKILL.
};

/// Runs the job to its end. Returns 0, or the status of the first rank that failed by itself.
int launch(const Launch& job);

}  // namespace covey::cluster
