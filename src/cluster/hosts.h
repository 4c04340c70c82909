#pragma once

#include <string>
#include <vector>

namespace covey::cluster {

struct Placement {
  std::string host;  ///< As ssh takes it; empty for this machine, without ssh.
  int host_index = 0;
  int local_rank = 0;
  int local_size = 1;
};

/// By rank. A host is "[user@]name", or "[user@]name:count" to fix its number of workers; the others divide the rest.
/// With `workers` 0, each of those gets one.
std::vector<Placement> place_workers(const std::vector<std::string>& hosts, int workers);

/// On `hosts` as for workers; with none, in turn on the workers' hosts.
std::vector<Placement> place_servers(const std::vector<std::string>& hosts, int servers,
                                     const std::vector<Placement>& workers);

/// The words that run a shell `script` on `host`. COVEY_SSH replaces the program and its options.
std::vector<std::string> over_ssh(const std::string& host, const std::string& script, double timeout);

/// The words that run a verb of Covey's on `host`, which has it at the same path as this one or on its PATH.
std::vector<std::string> covey_on(const std::string& host, const std::string& verb, double timeout);

/// Whether a line of ssh's says that the server dropped it before the login, as sshd does beyond its MaxStartups.
bool is_turned_away(std::string_view complaint);

/// The name under which other hosts reach `host`, with aliases of the ssh configuration resolved.
std::string network_name(const std::string& host);

std::string shell_quote(const std::string& word);

}  // namespace covey::cluster
