#include <map>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "group/discovery.h"

// TF_CONFIG has two rule sets, tf.distribute's and Estimator's; this accepts whatever either accepts. Vertex AI's
// CLUSTER_SPEC has the same shape with other job names.
namespace covey {
namespace {

using nlohmann::json;
using Tasks = std::map<int, std::string>;

std::string canonical_job(const std::string& name, const std::string& field) {
  static const std::map<std::string, std::string> kJobs = {
      {"chief", "chief"},    {"master", "chief"},        {"workerpool0", "chief"},
      {"worker", "worker"},  {"workerpool1", "worker"},  {"ps", "ps"},
      {"workerpool2", "ps"}, {"evaluator", "evaluator"}, {"workerpool3", "evaluator"}};
  const auto found = kJobs.find(lower(name));
  if (found == kJobs.end()) fail(field, " is '", name, "'; choose from chief, master, worker, ps, evaluator");
  return found->second;
}

// Printing a nested value would recurse as deeply as it nests.
std::string show(const json& value) { return value.is_primitive() ? value.dump() : cat("an ", value.type_name()); }

int to_index(const json& value, const std::string& field) {
  const auto index = parse_number<int>(value.is_string() ? value.get<std::string>() : show(value));
  if (!index || *index < 0) fail(field, " is ", show(value), "; it must be a whole number from 0");
  return *index;
}

Tasks read_tasks(const json& tasks, const std::string& field) {
  if (!tasks.is_structured()) fail(field, " is ", show(tasks), "; it must be an array of \"host:port\"");
  Tasks result;
  for (const auto& item : tasks.items()) {
    const std::string place = cat(field, "[", item.key(), "]");
    if (!item.value().is_string()) fail(place, " is ", show(item.value()), "; it must be \"host:port\"");
    result[to_index(item.key(), "the index of " + place)] = item.value().get<std::string>();
  }
  return result;
}

std::map<std::string, Tasks> read_jobs(const json& cluster, const std::string& field) {
  if (!cluster.is_object()) fail(field, " is ", show(cluster), "; it must map job names to their tasks");
  std::map<std::string, Tasks> jobs;
  for (const auto& item : cluster.items()) {
    Tasks& tasks = jobs[canonical_job(item.key(), "a job of " + field)];
    if (!tasks.empty()) fail(field, " lists '", item.key(), "' twice, under two names (master is the chief)");
    tasks = read_tasks(item.value(), field + "." + item.key());
  }
  if (jobs["chief"].size() > 1) fail(field, " lists ", jobs["chief"].size(), " chiefs; there can be only one");
  return jobs;
}

// A server that its description does not list has no port, and learns so only if it is asked to serve.
void place_server(const json& cluster, const json& index, const std::string& variable, GroupOptions& options) {
  if (cluster.empty() || index.is_null()) return;
  Tasks servers = read_jobs(cluster, variable + ": cluster")["ps"];
  const int own = to_index(index, variable + ": task.index");
  if (servers.contains(own)) set_endpoint(servers[own], cat(variable, ": cluster.ps[", own, "]"), options);
}

void place_worker(const json& cluster, const std::string& variable, const std::string& job, int index,
                  GroupOptions& options) {
  const std::string field = variable + ": cluster";
  auto jobs = read_jobs(cluster, field);
  if (jobs[job].empty()) fail(variable, ": task.type is '", job, "', but cluster lists no such task");
  if (!jobs[job].contains(index)) fail(variable, ": task.index is ", index, ", but cluster.", job, " has no such task");
  const Tasks& chief = jobs["chief"];
  const Tasks& workers = jobs["worker"];
  if (!workers.empty() && workers.rbegin()->first >= std::ssize(workers)) {
    fail(field, ".worker leaves out some workers; synchronous training needs them all");
  }
  options.size = static_cast<int>(chief.size() + workers.size());
  options.rank = job == "chief" ? 0 : index + static_cast<int>(chief.size());
  if (options.servers.empty()) {
    for (const auto& [number, endpoint] : jobs["ps"]) options.servers.push_back(endpoint);
  }
  std::string leader;
  options.one_host = true;
  for (const Tasks* tasks : {&chief, &workers}) {
    for (const auto& [number, endpoint] : *tasks) {
      GroupOptions task;
      set_endpoint(endpoint, cat(field, tasks == &chief ? ".chief[" : ".worker[", number, "]"), task);
      if (leader.empty()) {
        leader = options.address = task.address;
        options.port = task.port;
      }
      options.one_host = options.one_host && task.address == leader;
    }
  }
}

}  // namespace

bool read_cluster_description(const std::string& variable, const std::string& text, GroupOptions& options) {
  json config;
  try {
    config = json::parse(text);
  } catch (const json::exception& error) {
    fail(variable, " is not JSON: ", error.what());
  }
  if (!config.is_object()) fail(variable, " is ", show(config), "; it must be a JSON object");
  const bool sparse = config.contains("sparseCluster");
  const json& cluster = config["cluster"];
  json& task = config["task"];
  if (cluster.empty() && task.empty() && !sparse) return false;
  if (!task.is_object() || !task["type"].is_string()) fail(variable, ": task.type is missing or not a string");
  const std::string job = canonical_job(task["type"].get<std::string>(), variable + ": task.type");
  if (job == "evaluator" || job == "ps") {
    options.role = job == "ps" ? Role::server : Role::evaluator;
    if (job == "ps") place_server(cluster, task["index"], variable, options);
    return true;
  }
  if (task["index"].is_null()) fail(variable, ": task.index is missing");
  const int index = to_index(task["index"], variable + ": task.index");
  if (sparse) {
    fail(variable, ": sparseCluster does not say how many workers there are; turn enableDynamicWorker off");
  }
  if (!cluster.empty()) {
    place_worker(cluster, variable, job, index, options);
  } else if (job != "worker" || index != 0) {
    fail(variable, ": cluster is missing, but task says that this is ", job, " ", index);
  }
  return true;
}

}  // namespace covey
