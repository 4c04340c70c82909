#include "cluster/shared_settings.h"

#include <unistd.h>

#include <array>

#include "base/environment.h"
#include "base/text.h"

namespace covey::cluster {
namespace {

constexpr std::array kOfProcess = {"COVEY_RANK",         "COVEY_SIZE",     "COVEY_LOCAL_SIZE", "COVEY_ADDRESS",
                                   "COVEY_ROLE",         "COVEY_TASK",     "COVEY_JOB",        "COVEY_JOINS",
                                   "COVEY_MIN",          "COVEY_STORE",    "COVEY_STORE_KEY",  "COVEY_KEY",
                                   "COVEY_KEY_FILE",     "COVEY_HOST",     "COVEY_HOME",       "COVEY_CACHE",
                                   "COVEY_SSH",          "COVEY_NO_PIN",   "COVEY_PARTITIONS", "COVEY_VICTIM_FILE",
                                   "COVEY_OUTPUTS_FILE", "COVEY_KEYBOARD", "COVEY_GATEWAY",    "COVEY_MASTER_GATEWAY",
                                   "COVEY_JOIN",         "COVEY_RECORD",   "NCCL_HOSTID"};
constexpr std::array kOfLaunch = {"COVEY_PORTS", "COVEY_TLS", "COVEY_TRANSPORT", "COVEY_SERVERS", "COVEY_OUT"};
constexpr std::array kOfHost = {"COVEY_MEMORY",       "COVEY_GPU_LIBRARY", "COVEY_CLUSTER",     "COVEY_IGNITE_PASSWORD",
                                "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA",       "NCCL_IB_GID_INDEX", "NCCL_TOPO_FILE"};

Scope scope_of(std::string_view name) {
  const auto is_among = [&](const auto& names) { return std::ranges::count(names, name) > 0; };
  if (!(name.starts_with("COVEY_") || name.starts_with("NCCL_")) || is_among(kOfProcess)) return Scope::process;
  if (is_among(kOfHost)) return Scope::host;
  return is_among(kOfLaunch) ? Scope::launch : Scope::job;
}

}  // namespace

std::map<std::string, std::string> settings_of(Scope scope) {
  std::map<std::string, std::string> settings;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string name(text.substr(0, text.find('=')));
    if (const auto value = get_variable(name); value && scope_of(name) == scope) settings[name] = *value;
  }
  return settings;
}

}  // namespace covey::cluster
