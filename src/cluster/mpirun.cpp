#include "cluster/mpirun.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>

#include "base/environment.h"
#include "base/text.h"
#include "cluster/host_share.h"
#include "cluster/hosts.h"
#include "cluster/process.h"
#include "cluster/shared_settings.h"
#include "net/mpi.h"
#include "net/socket.h"

namespace covey::cluster {
namespace {

// mpirun ends its job on SIGHUP, whatever it inherits. So this returns in a child that has a session of its own, and
// the parent stays behind to pass on other signals and the status.
void leave_terminal() {
  const pid_t child = fork();
  if (child < 0) fail_errno("cannot start mpirun");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    setsid();
    return;
  }
  const Signals signals{SIGINT, SIGTERM, SIGCHLD};
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    std::array entry = {pollfd{.fd = signals.fd(), .events = POLLIN}};
    net::poll_for(entry, 1);
    if (const auto number = signals.next(); number && *number != SIGCHLD) kill(child, *number);
  }
  std::_Exit(shell_status(status));
}

}  // namespace

void become_mpirun(const Launch& job) {
  if (ignores_hangups()) leave_terminal();  // First, since loading MPI may install a handler of its own.
  net::require_mpi();
  if (job.min_workers > 0 || job.servers > 0 || !job.server_hosts.empty() || !job.sync.empty())
    fail("--transport mpi hands the job to mpirun, which has no --min, --servers or --sync");
  const std::vector<Placement> placements = place_workers(job.hosts, job.workers);
  std::vector<std::string> words = {"mpirun", "-n", cat(placements.size()), "--oversubscribe", "--bind-to", "none"};
  std::vector<std::string> hosts(placements.size());
  std::ranges::transform(placements, hosts.begin(),
                         [](const Placement& place) { return place.host.empty() ? "localhost" : place.host; });
  if (!job.hosts.empty()) words.insert(words.end(), {"--host", join(hosts, ",")});
  // Variables are passed by name alone, so that no value appears on a command line.
  for (const auto& [name, value] : job.variables) setenv(name.c_str(), value.c_str(), 1);
  for (const auto& [name, value] : job.variables) words.insert(words.end(), {"-x", name});
  for (const Scope scope : {Scope::job, Scope::launch, Scope::host}) {
    for (const auto& [name, value] : settings_of(scope)) words.insert(words.end(), {"-x", name});
  }
  // A host that has the job's program but not the command `covey` runs its ranks as they are.
  const std::string script = cat("for covey in ", shell_quote(own_executable()),
                                 R"( covey; do command -v "$covey" >/dev/null && exec "$covey" mpi-rank)",
                                 job.pin ? "" : " --no-pin", R"( -- "$@"; done; exec "$@")");
  words.insert(words.end(), {"sh", "-c", script, "sh"});
  words.insert(words.end(), job.command.begin(), job.command.end());
  become(words);
}

void become_mpi_rank(std::vector<std::string> command, bool pin) {
  const auto number = [](const char* name) { return parse_number<int>(get_variable(name).value_or("")).value_or(-1); };
  const int rank = number("OMPI_COMM_WORLD_LOCAL_RANK");
  const int size = number("OMPI_COMM_WORLD_LOCAL_SIZE");
  if (command.empty() || rank < 0 || rank >= size) fail("mpi-rank is for Open MPI's mpirun to start, with a program");
  std::map<std::string, std::string> variables = {{"LOCAL_RANK", cat(rank)}, {"LOCAL_WORLD_SIZE", cat(size)}};
  take_share_of_host(rank, size, pin, variables);
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  // mpirun also finds a program in the current folder.
  if (command[0].find('/') == std::string::npos && std::filesystem::is_regular_file(command[0]) &&
      output_of({"sh", "-c", R"(command -v "$0")", command[0]}).empty())
    command[0] = "./" + command[0];
  become(command);
}

}  // namespace covey::cluster
