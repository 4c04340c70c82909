#include <CLI/CLI.hpp>
#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/cluster_verbs.h"
#include "cluster/placement.h"

namespace covey::cli {

Action define_nodes(CLI::App& verb) {
  auto json = std::make_shared<bool>();
  verb.add_flag("--json", *json, "One JSON object for each node");
  return with_cluster(verb, [json](const cluster::ClusterClient& client) {
    const cluster::Floor floor(client.nodes(), client.jobs(store::Table::live));
    auto rows = nlohmann::ordered_json::array();
    for (const cluster::Node& node : floor.nodes()) {
      const cluster::Resources left = floor.free_on(node);
      rows.push_back({{"name", node.name},
                      {"address", floor.address_of(node)},
                      {"cores", node.offered.cores},
                      {"free_cores", left.cores},
                      {"busy_cores", std::round(10 * node.used.cores) / 10},
                      {"used_memory_mib", node.used.memory_mib},
                      {"memory_mib", node.offered.memory_mib},
                      {"free_memory_mib", left.memory_mib},
                      {"gpus", node.offered.gpus},
                      {"free_gpus", left.gpus}});
    }
    print_listing(
        rows, {"name", "address", "cores", "free_cores", "memory_mib", "gpus", "busy_cores", "used_memory_mib"}, *json);
    return 0;
  });
}

}  // namespace covey::cli
