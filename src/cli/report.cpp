#include <CLI/CLI.hpp>
#include <iostream>

#include "base/files.h"
#include "base/log.h"
#include "cli/verbs.h"
#include "record/history.h"
#include "record/json_line.h"

namespace covey::cli {
namespace {

namespace fs = std::filesystem;
using record::Json;

struct Arguments {
  std::string folder;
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
    summary["workers"].push_back({{"worker", worker},
                                  {"steps", effort.steps},
                                  {"compute", effort.compute},
                                  {"transfer", effort.transfer},
                                  {"waiting", effort.waiting}});
  }
  for (const auto& [link, bytes] : run.traffic)
    summary["links"].push_back({{"from", link.first}, {"to", link.second}, {"bytes", bytes}});
  for (const auto& [seconds, step, text] : run.happenings)
    summary["events"].push_back({{"seconds", seconds}, {"step", step}, {"text", text}});
  return summary;
}

}  // namespace

Action define_report(CLI::App& verb) {
  auto arguments = std::make_shared<Arguments>();
  verb.add_option("folder", arguments->folder, "The run's folder")->required()->check(CLI::ExistingDirectory);
  verb.add_option("--out", arguments->out, "HTML file to write; by default report.html in the run's folder")
      ->type_name("FILE");
  verb.add_flag("--json", arguments->json, "Also print its figures, as one JSON object");
  return [arguments] {
    const fs::path folder = arguments->folder;
    const fs::path page = arguments->out.empty() ? folder / "report.html" : fs::path(arguments->out);
    const auto run = record::History::read(folder);
    if (run.damaged_lines > 0) log("damaged lines that were left out of the report: ", run.damaged_lines);
    OutputFile file(page);
    file.write(record::page_of(run, fs::canonical(folder).filename()));
    file.flush();
    std::cout << (arguments->json ? record::as_line(as_json(run, page))
                                  : cat(record::verdict_on(run), "\n", page.string()))
              << "\n";
    return 0;
  };
}

}  // namespace covey::cli
