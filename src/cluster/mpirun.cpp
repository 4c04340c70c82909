#include "cluster/mpirun.h"

#include <cstdlib>

#include "base/environment.h"
#include "base/text.h"
#include "cluster/hosts.h"
#include "net/mpi.h"

namespace covey::cluster {

std::vector<std::string> under_mpirun(const Launch& job) {
  net::require_mpi();
  if (job.min_workers > 0 || job.servers > 0 || !job.server_hosts.empty() || !job.sync.empty())
    fail("--transport mpi hands the job to mpirun, which has no --min, --servers or --sync");
  const std::vector<Placement> placements = place_workers(job.hosts, job.workers);
  std::vector<std::string> words = {"mpirun", "-n", cat(placements.size()), "--oversubscribe", "--bind-to", "none"};
  std::vector<std::string> hosts(placements.size());
  std::ranges::transform(placements, hosts.begin(),
                         [](const Placement& place) { return place.host.empty() ? "localhost" : place.host; });
  if (!job.hosts.empty()) words.insert(words.end(), {"--host", join(hosts, ",")});
  // By name alone, so that no value appears on a command line.
  for (const auto& [name, value] : job.variables) setenv(name.c_str(), value.c_str(), 1);
  for (const auto& [name, value] : job.variables) words.insert(words.end(), {"-x", name});
  for (const char* name : kSharedSettings) {
    if (get_variable(name)) words.insert(words.end(), {"-x", name});
  }
  words.insert(words.end(), job.command.begin(), job.command.end());
  return words;
}

}  // namespace covey::cluster
