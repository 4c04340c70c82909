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

/// Returns each rank's placement. A host is "[user@]name", or "[user@]name:count" to fix its number of workers. Hosts
/// with no count divide the remaining workers, or get one each if `workers` is 0.
std::vector<Placement> place_workers(const std::vector<std::string>& hosts, int workers);

/// Places servers on `hosts` in the same way. With no `hosts`, it goes round the workers' hosts.
std::vector<Placement> place_servers(const std::vector<std::string>& hosts, int servers,
                                     const std::vector<Placement>& workers);

/// Returns the command that runs a shell `script` on `host`. COVEY_SSH replaces ssh and its options.
std::vector<std::string> over_ssh(const std::string& host, const std::string& script, double timeout);

/// Returns the command that runs `covey VERB` on `host`. Covey must be at the same path there, or have been brought
/// along, or be on the PATH.
std::vector<std::string> covey_on(const std::string& host, const std::string& verb, double timeout);

/// Whether a line of ssh's says that the server dropped it before the login, as sshd does beyond its MaxStartups.
bool is_turned_away(std::string_view complaint);

/// The name under which other hosts reach `host`, with aliases of the ssh configuration resolved.
std::string network_name(const std::string& host);

std::string shell_quote(const std::string& word);

}  // namespace covey::cluster
