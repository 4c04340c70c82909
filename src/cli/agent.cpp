#include "cluster/agent.h"

#include <CLI/CLI.hpp>

#include "cli/cluster_verbs.h"
#include "cluster/agent_folder.h"

namespace covey::cli {

Action define_agent(CLI::App& verb) {
  constexpr int kMaxPort = 65535;
  auto options = std::make_shared<cluster::AgentOptions>();
  auto offered = std::make_shared<cluster::Resources>(-1, -1, -1);
  add_cluster_option(verb, options->cluster);
  verb.add_option("--port", options->port, "Port of the store that an agent with no --cluster serves")
      ->check(CLI::Range(1, kMaxPort))
      ->capture_default_str();
  verb.add_option("--name", options->name, "Name of this node; by default the host name");
  verb.add_option("--address", options->address,
                  "Address at which other hosts reach this one; by default the one from which it reaches the store, "
                  "or, beside the store, the one most like the other agents'");
  verb.add_option("--announce", options->announced,
                  "The HOST or HOST:PORT at which other hosts reach this one, as through a router")
      ->type_name("ADDRESS");
  verb.add_option("--cores", offered->cores, "Cores to offer; by default all. With 0, the agent runs no tasks")
      ->check(CLI::NonNegativeNumber);
  verb.add_option("--memory", offered->memory_mib, "MiB to offer; by default all that is free")
      ->check(CLI::NonNegativeNumber);
  verb.add_option("--gpus", offered->gpus, "GPUs to offer; by default all")->check(CLI::NonNegativeNumber);
  return [options, offered] {
    const cluster::Resources here = cluster::resources_here();
    options->offered = {offered->cores < 0 ? here.cores : offered->cores,
                        offered->memory_mib < 0 ? here.memory_mib : offered->memory_mib,
                        offered->gpus < 0 ? here.gpus : offered->gpus};
    return cluster::run_agent(*options);
  };
}

}  // namespace covey::cli
