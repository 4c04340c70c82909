#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "cli/cluster_verbs.h"
#include "cluster/journal_copy.h"
#include "record/standing.h"

namespace covey::cli {
namespace {

using cluster::Task;
using Json = nlohmann::ordered_json;

std::string age_of(double since) {
  const auto seconds = static_cast<std::int64_t>(std::max(0.0, cluster::seconds_since_1970() - since));
  return seconds < 120 ? cat(seconds, " s") : seconds < 7200 ? cat(seconds / 60, " min") : cat(seconds / 3600, " h");
}

// The table has words for the figures, and JSON has numbers.
Json describe_progress(store::Store& store, const cluster::Job& job, bool as_json) {
  const std::optional<record::History> run = cluster::history_of(store, job);
  record::Standing standing = run ? record::Standing::of(*run) : record::Standing();
  if (job.state != cluster::Job::State::running) standing = {standing.step, standing.loss};
  if (!as_json) {
    return {{"step", run ? cat(standing.step) : "-"},
            {"loss", standing.loss_text()},
            {"speed", standing.speed_text()},
            {"left", standing.time_left_text()}};
  }
  const auto number = [](const std::optional<double>& value) { return value ? Json(*value) : Json(); };
  return {{"step", run ? Json(standing.step) : Json()},
          {"loss", number(standing.loss)},
          {"seconds_per_step", number(standing.seconds_per_step)},
          {"samples_per_second", number(standing.samples_per_second)},
          {"seconds_left", number(standing.seconds_left)}};
}

Json describe(const cluster::Job& job) {
  Json tasks = Json::array();
  for (const Task& task : job.tasks) {
    tasks.push_back(
        {{"role", std::array{"worker", "server", "evaluator"}.at(static_cast<int>(task.role))},
         {"index", task.index},
         {"node", task.node_name},
         {"state", std::array{"waiting", "placed", "ready", "running", "ended"}.at(static_cast<int>(task.phase))},
         {"status", task.phase == Task::Phase::ended ? Json(task.status) : Json()},
         {"failures", task.failures}});
  }
  const auto is_at_work = [](const Task& task) { return task.is_worker() && task.phase == Task::Phase::running; };
  const bool has_ended = job.state == cluster::Job::State::ended;
  return {{"id", job.id},
          {"name", job.request.name},
          {"state", job.condition()},
          {"workers", std::ranges::count_if(job.tasks, is_at_work)},
          {"restarts", std::min(job.restarts, job.request.restarts)},
          {"age", age_of(job.submitted)},
          {"reason", job.reason},
          {"status", has_ended ? Json(job.status) : Json()},
          {"submitted", job.submitted},
          {"command", job.request.command},
          {"tasks", tasks}};
}

}  // namespace

Action define_ps(CLI::App& verb) {
  auto all = std::make_shared<bool>();
  auto json = std::make_shared<bool>();
  verb.add_flag("-a,--all", *all, "Also list jobs that have ended");
  verb.add_flag("--json", *json, "One JSON object for each job, with its tasks");
  return with_cluster(verb, [all, json](const cluster::ClusterClient& client) {
    std::map<std::pair<double, std::string>, Json> jobs;
    for (const store::Table table : {store::Table::live, store::Table::history}) {
      if (table == store::Table::history && !*all) break;
      for (const cluster::Job& job : client.jobs(table)) {
        if (!*all && job.state == cluster::Job::State::ended) continue;
        (jobs[{job.submitted, job.id}] = describe(job)).update(describe_progress(client.store(), job, *json));
      }
    }
    Json rows = Json::array();
    for (const auto& [order, row] : jobs) rows.push_back(row);
    print_listing(
        rows, {"id", "name", "state", "workers", "restarts", "age", "step", "loss", "speed", "left", "reason"}, *json);
    return 0;
  });
}

}  // namespace covey::cli
