#include <CLI/CLI.hpp>
#include <iostream>

#include "base/files.h"
#include "base/log.h"
#include "cli/cluster_verbs.h"
#include "cluster/journal_copy.h"
#include "record/json_line.h"

namespace covey::cli {
namespace {

namespace fs = std::filesystem;
using record::Json;

struct Arguments {
  std::string folder;
  std::string cluster;
  std::string out;
  bool json = false;
};

Json as_json(const record::History& run, const fs::path& page) {
  Json summary = {{"page", page.string()},    {"verdict", record::verdict_on(run)},
                  {"strategy", run.strategy}, {"steps", run.steps},
                  {"seconds", run.seconds},   {"latest", Json::object()},
                  {"workers", Json::array()}, {"links", Json::array()},
                  {"plan", run.plan},         {"events", Json::array()}};
  for (const auto& [name, points] : run.curves) summary["latest"][name] = points.back().value;
  for (const auto& [worker, effort] : run.efforts) {
    summary["workers"].push_back(
        {{"worker", worker},
         {"steps", effort.steps},
         {"compute", effort.compute},
         {"transfer", effort.transfer},
         {"waiting", effort.waiting},
         {"peak_memory", run.peak_memory.contains(worker) ? Json(run.peak_memory.at(worker)) : Json()}});
  }
  for (const auto& [link, bytes] : run.traffic)
    summary["links"].push_back({{"from", link.first}, {"to", link.second}, {"bytes", bytes}});
  for (const auto& [seconds, step, text] : run.happenings)
    summary["events"].push_back({{"seconds", seconds}, {"step", step}, {"text", text}});
  return summary;
}

int write_report(const record::History& run, const std::string& title, fs::path page, const Arguments& arguments) {
  if (!arguments.out.empty()) page = arguments.out;
  if (run.damaged_lines > 0) log("damaged lines that were left out of the report: ", run.damaged_lines);
  OutputFile file(page);
  file.write(record::page_of(run, title));
  file.flush();
  std::cout << (arguments.json ? record::as_line(as_json(run, page))
                               : cat(record::verdict_on(run), "\n", page.string()))
            << "\n";
  return 0;
}

int report_on_job(const Arguments& arguments) {
  std::optional<cluster::ClusterClient> client;
  cluster::Job job;
  try {
    client.emplace(arguments.cluster, cluster::cluster_secret(false)).check_key(false);
    job = client->find(arguments.folder);
  } catch (const Error& error) {
    fail("there is no folder ", arguments.folder, ", nor such a job: ", error.what());
  }
  const std::optional<record::History> run = cluster::history_of(client->store(), job);
  if (!run) fail("job ", job.id, " has recorded no step of training; its state is: ", job.condition());
  return write_report(*run, job.request.name, cat("report-", job.id, ".html"), arguments);
}

}  // namespace

Action define_report(CLI::App& verb) {
  auto arguments = std::make_shared<Arguments>();
  verb.add_option("run", arguments->folder, "The run's folder, or a cluster's job")->required();
  add_cluster_option(verb, arguments->cluster);
  verb.add_option("--out", arguments->out,
                  "HTML file to write; by default report.html in the run's folder, or report-ID.html")
      ->type_name("FILE");
  verb.add_flag("--json", arguments->json, "Also print its figures, as one JSON object");
  return [arguments] {
    const fs::path folder = arguments->folder;
    if (!fs::is_directory(folder) || !arguments->cluster.empty()) return report_on_job(*arguments);
    return write_report(record::History::read(folder), fs::canonical(folder).filename(), folder / "report.html",
                        *arguments);
  };
}

}  // namespace covey::cli
