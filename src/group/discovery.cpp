#include "group/discovery.h"

#include <array>

#include "base/files.h"
#include "base/text.h"
#include "net/doors.h"
#include "net/mpi.h"

namespace covey {
namespace {

constexpr int kMaxPort = 65535;
constexpr std::size_t kMaxKeyBytes = 4096;

struct Launcher {
  const char* rank;
  const char* size;
  const char* local_size;
};

constexpr Launcher kCovey{"COVEY_RANK", "COVEY_SIZE", "COVEY_LOCAL_SIZE"};
constexpr Launcher kRankFamily{"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"};
constexpr Launcher kOpenMpi{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"};
constexpr Launcher kPmi{"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"};
constexpr Launcher kSlurm{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"};

template <class T>
T in_range(std::string_view source, std::string_view text, T low, T high) {
  const auto value = parse_number<T>(text);
  if (!value || !(*value >= low && *value <= high)) {
    fail(source, " is '", text, "'; it must be a number from ", low, " to ", high);
  }
  return *value;
}

std::string required(const Environment& environment, const std::string& name, std::string_view because) {
  const auto value = environment(name);
  if (!value) fail(because, " is set but ", name, " is not");
  return *value;
}

std::string without_brackets(std::string_view host) {
  return std::string(host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host);
}

// Returns the first host of a Slurm list. For "n[007-015,020],h2", that is "n007".
std::string first_slurm_host(std::string_view list) {
  std::string host;
  for (std::size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return host;
}

// Slurm reserves no port. This picks one above the ephemeral range, which concurrent job steps are unlikely to share.
void meet_at_first_slurm_host(const Environment& environment, GroupOptions& options) {
  constexpr int kFirstPort = 61440;
  constexpr int kPorts = 4096;
  const auto number = [&](const char* name) {
    return parse_number<std::uint64_t>(environment(name).value_or("")).value_or(0);
  };
  options.address = options.one_host ? net::kLoopback
                                     : first_slurm_host(required(environment, "SLURM_STEP_NODELIST", "SLURM_PROCID"));
  options.port = kFirstPort + static_cast<int>((number("SLURM_JOB_ID") * 17 + number("SLURM_STEP_ID")) % kPorts);
  if (const auto port = environment("MASTER_PORT")) options.port = in_range("MASTER_PORT", *port, 1, kMaxPort);
}

// `srun --mpi=pmi2` sets PMI's variables beside its own, and MPI is then needed only to hand out a key. MPICH's mpiexec
// sets them too, and has its own count of local ranks.
bool slurm_suffices(const Environment& environment, const GroupOptions& options) {
  const bool is_same_job = environment(kPmi.rank) == environment(kSlurm.rank) &&
                           environment(kPmi.size) == environment(kSlurm.size) && !environment(kPmi.local_size);
  const bool needs_key = options.key.empty() && environment(kSlurm.local_size) != environment(kSlurm.size);
  return is_same_job && !(needs_key && net::has_mpi());
}

bool read_launcher(const Environment& environment, const Launcher& launcher, GroupOptions& options) {
  const bool is_outer = &launcher != &kCovey && &launcher != &kRankFamily;
  const bool is_slurm = &launcher == &kSlurm;
  if (!environment(launcher.size) && (!environment(launcher.rank) || is_slurm)) return false;
  options.size = in_range(launcher.size, required(environment, launcher.size, launcher.rank), 1, kMaxRanks);
  options.rank = in_range(launcher.rank, required(environment, launcher.rank, launcher.size), 0, options.size - 1);
  options.one_host = environment(launcher.local_size) == std::to_string(options.size);
  if (options.size == 1) return true;
  if (const auto endpoint = environment("COVEY_ADDRESS")) {
    set_endpoint(*endpoint, "COVEY_ADDRESS", options);
  } else if (!environment("MASTER_ADDR") && is_slurm && options.transport != Transport::mpi) {
    meet_at_first_slurm_host(environment, options);
  } else if (!environment("MASTER_ADDR") && is_outer && net::has_mpi()) {
    options.meeting = Meeting::mpi;
  } else {
    if (&launcher == &kRankFamily && environment("TORCHELASTIC_USE_AGENT_STORE") == "True")
      options.meeting = Meeting::torchrun;
    options.address = without_brackets(trim(required(environment, "MASTER_ADDR", launcher.size)));
    options.port = in_range("MASTER_PORT", required(environment, "MASTER_PORT", launcher.size), 1, kMaxPort);
    // A script that starts processes of its own may have changed MASTER_ADDR.
    const auto alias = split(environment(net::kMasterGatewayVariable).value_or(""), '=');
    if (alias.size() == 2 && alias[0] == options.address && options.meeting != Meeting::torchrun)
      options.address = alias[1];
  }
  return true;
}

void find_job(const Environment& environment, GroupOptions& options) {
  // RANK and its related variables do not give a role, so without this every task would be a worker.
  options.role = parse_choice<Role>("COVEY_ROLE", environment("COVEY_ROLE").value_or("worker"),
                                    std::array{"worker", "evaluator", "server"});
  if (options.role == Role::server)
    options.port = in_range("MASTER_PORT", required(environment, "MASTER_PORT", "COVEY_ROLE"), 1, kMaxPort);
  if (options.role != Role::worker || options.joins) return;
  if (read_launcher(environment, kCovey, options) || read_launcher(environment, kRankFamily, options)) return;
  for (const std::string variable : {"TF_CONFIG", "CLUSTER_SPEC"}) {
    const auto json = environment(variable);
    if (json && read_cluster_description(variable, *json, options)) return;
  }
  // Innermost first: processes that mpirun starts inside a Slurm job inherit misleading SLURM_ values.
  if (read_launcher(environment, kOpenMpi, options)) return;
  if (!slurm_suffices(environment, options) && read_launcher(environment, kPmi, options)) return;
  read_launcher(environment, kSlurm, options);
}

}  // namespace

void set_endpoint(std::string_view endpoint, const std::string& source, GroupOptions& options) {
  net::Endpoint parsed = net::parse_endpoint(endpoint, source);
  options.address = std::move(parsed.host);
  options.port = parsed.port;
}

bool is_on(const Environment& environment, const std::string& name) {
  constexpr std::array kWords = {"0", "false", "no", "off", "1", "true", "yes", "on"};
  return parse_choice<std::size_t>(name, trim(environment(name).value_or("0")), kWords) >= kWords.size() / 2;
}

std::string key_from(const Environment& environment) {
  if (const auto key = environment("COVEY_KEY")) return std::string(trim(*key));
  const auto path = environment("COVEY_KEY_FILE");
  if (!path) return {};
  std::string key(trim(read_file(*path, kMaxKeyBytes)));
  if (key.empty()) fail("COVEY_KEY_FILE names ", *path, ", which is empty");
  return key;
}

net::PortRange ports_from(const Environment& environment) {
  const std::string text = environment("COVEY_PORTS").value_or("");
  if (text.empty()) return {};
  const auto ends = text.find('-') == std::string::npos ? std::vector{text, text} : split(text, '-');
  if (ends.size() != 2) fail("COVEY_PORTS is '", text, "'; it must be one port, or FIRST-LAST, such as 29500-29520");
  const int first = in_range("the first port of COVEY_PORTS", ends[0], 1, kMaxPort);
  return {first, in_range("the last port of COVEY_PORTS", ends[1], first, kMaxPort)};
}

GroupOptions discover_settings(const Environment& environment) {
  constexpr double kMinSeconds = 0.1;
  constexpr double kMaxSeconds = 1e6;
  GroupOptions options;
  options.key = key_from(environment);
  const net::PortRange ports = ports_from(environment);
  options.first_port = ports.first;
  options.last_port = ports.last;
  if (const auto text = environment("COVEY_TIMEOUT")) {
    options.timeout = options.start_timeout = in_range("COVEY_TIMEOUT", *text, kMinSeconds, kMaxSeconds);
  }
  if (const auto text = environment("COVEY_START_TIMEOUT")) {
    options.start_timeout = in_range("COVEY_START_TIMEOUT", *text, kMinSeconds, kMaxSeconds);
  }
  if (const auto text = environment("COVEY_TRANSPORT")) {
    options.transport = parse_choice<Transport>("COVEY_TRANSPORT", *text, std::array{"auto", "tcp", "mpi"});
  }
  if (const auto text = environment("COVEY_ALGORITHM")) {
    options.algorithm =
        parse_choice<Algorithm>("COVEY_ALGORITHM", *text, std::array{"auto", "ring", "doubling", "two-level"});
  }
  if (const auto text = environment("COVEY_SERVERS")) options.servers = split(*text, ',');
  for (GroupOptions parsed; const std::string& server : options.servers)
    set_endpoint(server, "a server of COVEY_SERVERS", parsed);
  options.host = environment("COVEY_HOST").value_or("");
  options.tls = is_on(environment, "COVEY_TLS");
  options.store = environment("COVEY_STORE").value_or("");
  options.store_key = environment("COVEY_STORE_KEY").value_or("");
  options.job = environment("COVEY_JOB").value_or(options.job);
  options.task = environment("COVEY_TASK").value_or("");
  options.min_workers = in_range("COVEY_MIN", environment("COVEY_MIN").value_or("0"), 0, kMaxRanks);
  options.joins = is_on(environment, "COVEY_JOINS");
  return options;
}

GroupOptions discover(const Environment& environment) {
  GroupOptions options = discover_settings(environment);
  find_job(environment, options);
  return options;
}

GroupOptions discover() { return discover(get_variable); }

}  // namespace covey
