#include "group/discovery.h"

#include <array>

#include "base/files.h"
#include "base/text.h"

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
// Innermost first: processes that mpirun starts inside a Slurm job inherit misleading SLURM_ values.
constexpr std::array kOuterLaunchers = {
    Launcher{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    Launcher{"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"},
    Launcher{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"}};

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

bool read_launcher(const Environment& environment, const Launcher& launcher, GroupOptions& options) {
  if (!environment(launcher.size) && (!environment(launcher.rank) || &launcher == &kOuterLaunchers.back()))
    return false;
  options.size = in_range(launcher.size, required(environment, launcher.size, launcher.rank), 1, kMaxRanks);
  options.rank = in_range(launcher.rank, required(environment, launcher.rank, launcher.size), 0, options.size - 1);
  options.one_host = environment(launcher.local_size) == std::to_string(options.size);
  if (options.size == 1) return true;
  if (const auto endpoint = environment("COVEY_ADDRESS")) {
    set_endpoint(*endpoint, "COVEY_ADDRESS", options);
  } else {
    options.address = without_brackets(trim(required(environment, "MASTER_ADDR", launcher.size)));
    options.port = in_range("MASTER_PORT", required(environment, "MASTER_PORT", launcher.size), 1, kMaxPort);
  }
  return true;
}

void find_job(const Environment& environment, GroupOptions& options) {
  if (read_launcher(environment, kCovey, options) || read_launcher(environment, kRankFamily, options)) return;
  for (const std::string variable : {"TF_CONFIG", "CLUSTER_SPEC"}) {
    const auto json = environment(variable);
    if (json && read_cluster_description(variable, *json, options)) return;
  }
  for (const Launcher& launcher : kOuterLaunchers) {
    if (read_launcher(environment, launcher, options)) return;
  }
}

}  // namespace

void set_endpoint(std::string_view endpoint, const std::string& source, GroupOptions& options) {
  endpoint = trim(endpoint);
  const auto colon = endpoint.rfind(':');
  const std::string_view host = endpoint.substr(0, colon);
  if (colon == std::string_view::npos || host.empty() || (host.find(':') < host.size() && !host.starts_with('['))) {
    fail(source, " is '", endpoint, "'; it must be HOST:PORT, or [ADDRESS]:PORT for IPv6");
  }
  options.address = without_brackets(host);
  options.port = in_range("the port of " + source, endpoint.substr(colon + 1), 1, kMaxPort);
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
  const auto text = environment("COVEY_PORTS");
  if (!text) return {};
  const auto ends = split(*text, '-');
  if (ends.size() != 2) fail("COVEY_PORTS is '", *text, "'; it must be FIRST-LAST, such as 29500-29520");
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
    options.transport = parse_choice<Transport>("COVEY_TRANSPORT", *text, std::array{"auto", "tcp"});
  }
  if (const auto text = environment("COVEY_ALGORITHM")) {
    options.algorithm =
        parse_choice<Algorithm>("COVEY_ALGORITHM", *text, std::array{"auto", "ring", "doubling", "two-level"});
  }
  if (const auto text = environment("COVEY_SERVERS")) options.servers = split(*text, ',');
  for (GroupOptions parsed; const std::string& server : options.servers)
    set_endpoint(server, "a server of COVEY_SERVERS", parsed);
  options.host = environment("COVEY_HOST").value_or("");
  return options;
}

GroupOptions discover(const Environment& environment) {
  GroupOptions options = discover_settings(environment);
  find_job(environment, options);
  return options;
}

GroupOptions discover() { return discover(get_variable); }

}  // namespace covey
