#include "cluster/task_variables.h"

#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "base/environment.h"
#include "base/text.h"
#include "cluster/agent_folder.h"
#include "cluster/agent_gateway.h"
#include "cluster/shared_settings.h"
#include "net/doors.h"
#include "store/cache.h"

namespace covey::cluster {
namespace {

using Variables = std::map<std::string, std::string>;

std::string endpoint_of(const Task& task) { return net::Endpoint{task.address, task.port}.text(); }

void describe_cluster(const std::vector<Task>& company, const Task& task, Variables& variables) {
  nlohmann::json config = {{"cluster", nlohmann::json::object()}};
  std::vector<std::string> servers;
  for (const Task& other : company) {
    const bool is_chief = other.is_worker() && !config["cluster"].contains("chief");
    const char* type = is_chief ? "chief" : std::array{"worker", "ps", "evaluator"}.at(static_cast<int>(other.role));
    nlohmann::json& listed = config["cluster"][type];
    if (other.number == task.number) config["task"] = {{"type", type}, {"index", listed.size()}};
    listed.push_back(endpoint_of(other));
    if (other.role == Task::Role::server) servers.push_back(gateway_endpoint_of(other));
  }
  variables["TF_CONFIG"] = config.dump();
  variables["COVEY_SERVERS"] = join(servers, ",");
}

// A server or an evaluator is rank 0 in a world of size 1.
void describe_ranks(std::vector<Task> company, const Task& task, Variables& variables) {
  std::erase_if(company, [&](const Task& other) {
    return other.number != task.number && !(task.is_worker() && other.is_worker());
  });
  std::vector<std::string> nodes;
  int here = 0;
  for (int rank = 0; const Task& other : company) {
    if (std::ranges::count(nodes, other.node) == 0) nodes.push_back(other.node);
    if (other.number == task.number) {
      variables["RANK"] = cat(rank);
      variables["LOCAL_RANK"] = cat(here);
    }
    here += other.node == task.node ? 1 : 0;
    ++rank;
  }
  variables["WORLD_SIZE"] = cat(company.size());
  variables["LOCAL_WORLD_SIZE"] = cat(here);
  variables["GROUP_RANK"] = cat(std::ranges::find(nodes, task.node) - nodes.begin());
  variables["MASTER_ADDR"] = company.front().address;
  variables["MASTER_PORT"] = cat(company.front().port);
  variables[net::kMasterGatewayVariable] = cat(company.front().address, "=", gateway_of_node(company.front().node));
}

}  // namespace

std::string gateway_endpoint_of(const Task& task) {
  return net::Endpoint{gateway_of_node(task.node), task.port}.text();
}

Variables variables_of(const Job& job, const Task& task, const ClusterClient& client, const Node& node) {
  const Request& request = job.request;
  std::vector<Task> company = job.tasks;
  // An ended task's GPUs may have gone to another, and its place among the local ranks with them.
  std::erase_if(company, [&](const Task& other) {
    return other.port == 0 || (other.joins && !task.joins) || (task.joins && other.is_worker() && !other.is_active());
  });
  Variables variables = request.variables;
  for (const auto& [name, value] : task.variables) variables[name] = value;
  if (!request.cache.empty()) variables[store::ignite::kCacheVariable] = request.cache;
  describe_cluster(company, task, variables);
  describe_ranks(company, task, variables);

  const int share = node.offered.cores / parse_number<int>(variables["LOCAL_WORLD_SIZE"]).value_or(1);
  variables.emplace("OMP_NUM_THREADS", cat(!task.is_worker()        ? 1
                                           : request.each.cores > 0 ? request.each.cores
                                                                    : std::max(1, share)));
  variables.emplace("PYTHONUNBUFFERED", "1");
  if (request.each.gpus > 0) {
    const std::vector<std::string> visible = visible_gpus();
    const bool sees_all = task.is_worker() && variables.contains(kNoPinVariable);
    std::vector<std::string> own;
    for (const Task& other : sees_all ? company : std::vector{task}) {
      if (other.node != task.node) continue;
      for (const int gpu : other.gpus) own.push_back(gpu < std::ssize(visible) ? visible[gpu] : cat(gpu));
    }
    variables["CUDA_VISIBLE_DEVICES"] = join(own, ",");
  }
  // Gloo would go by the host's own name, which often leads to loopback.
  if (const std::string name = net::interface_with(task.address); !name.empty() && !get_variable("GLOO_SOCKET_IFNAME"))
    variables.emplace("GLOO_SOCKET_IFNAME", name);

  variables["COVEY_RANK"] = variables["COVEY_SIZE"] = variables["COVEY_ADDRESS"] = "";
  variables[net::kGatewayVariable] = gateway_of_node(node.id);
  variables.emplace("COVEY_PORTS", "");  // Only the gateway needs an open port.
  variables["COVEY_ROLE"] = std::array{"worker", "server", "evaluator"}.at(static_cast<int>(task.role));
  variables["COVEY_KEY"] = to_hex(hmac_sha256(client.secret().key, "job " + job.id));
  variables["COVEY_STORE_KEY"] = client.secret().key;
  variables["COVEY_STORE"] = variables["COVEY_CLUSTER"] = store::Url::parse(client.url()).whole_text();
  variables["COVEY_TLS"] = client.secret().tls ? "1" : "0";
  variables["COVEY_JOB"] = job.id;
  variables["COVEY_TASK"] = cat(task.number);
  variables["COVEY_MIN"] = cat(task.is_worker() ? request.min_workers : 0);
  variables["COVEY_JOINS"] = task.is_worker() && task.joins ? "1" : "0";
  return variables;
}

}  // namespace covey::cluster
