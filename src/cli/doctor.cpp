#include "cluster/doctor.h"

#include <CLI/CLI.hpp>
#include <iomanip>
#include <iostream>

#include "base/text.h"
#include "cli/cluster_verbs.h"
#include "record/json_line.h"

namespace covey::cli {
namespace {

using cluster::Finding;

struct Arguments {
  std::string hosts;
  std::string cluster;
  bool json = false;
};

void print(const Finding& finding, bool as_json) {
  const char* const status = std::array{"ok", "warning", "fault"}.at(static_cast<int>(finding.status));
  if (as_json) {
    record::Json line = {{"check", finding.check},
                         {"subject", finding.subject},
                         {"status", status},
                         {"detail", finding.detail},
                         {"remedy", finding.remedy}};
    if (finding.link) line.update({{"bytes_per_second", finding.link->rate}, {"delay", finding.link->delay}});
    std::cout << record::as_line(line) << "\n";
  } else {
    std::cout << std::left << std::setw(9) << status << std::setw(12) << finding.check << finding.subject << ": "
              << finding.detail << "\n";
    if (!finding.remedy.empty()) std::cout << std::setw(9) << "" << std::setw(12) << "remedy" << finding.remedy << "\n";
  }
  std::cout.flush();
}

}  // namespace

Action define_doctor(CLI::App& verb) {
  auto arguments = std::make_shared<Arguments>();
  verb.add_option("--hosts", arguments->hosts, "Hosts to check, as for covey run; by default this host alone")
      ->type_name("A,B");
  add_cluster_option(verb, arguments->cluster);
  verb.get_option("--cluster")
      ->description("Also check this cluster's store; by default COVEY_CLUSTER, or the one that this host joined");
  verb.add_flag("--json", arguments->json, "One JSON object for each finding");
  return [arguments] {
    bool has_fault = false;
    const auto report = [&](const Finding& finding) {
      has_fault = has_fault || finding.status == Finding::Status::fault;
      print(finding, arguments->json);
    };
    if (!arguments->cluster.empty() || !cluster::default_cluster().empty())
      report(cluster::examine_cluster(arguments->cluster));
    cluster::examine(split(arguments->hosts.empty() ? "localhost" : arguments->hosts, ','), COVEY_VERSION, report);
    return has_fault ? 1 : 0;
  };
}

}  // namespace covey::cli
