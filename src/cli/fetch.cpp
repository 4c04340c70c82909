#include <CLI/CLI.hpp>
#include <iostream>

#include "base/log.h"
#include "cli/cluster_verbs.h"
#include "cluster/results.h"

namespace covey::cli {
namespace {

cluster::Gathered gather_with_backups(const cluster::ClusterClient& client, const cluster::Job& job,
                                      const std::filesystem::path& folder) {
  cluster::Backups backups;
  try {
    const cluster::Gathered gathered = cluster::gather_results(client, job, folder, &backups);
    backups.finish();
    return gathered;
  } catch (const std::exception&) {
    backups.finish();  // The files that were set aside before the failure must be named too.
    throw;
  }
}

}  // namespace

Action define_fetch(CLI::App& verb) {
  auto target = std::make_shared<std::string>();
  verb.footer("The results are the files that the job wrote in its folder. A running job gives only its checkpoints.");
  Action action = with_job(verb, [target](const cluster::ClusterClient& client, const cluster::Job& job) {
    const std::filesystem::path folder = target->empty() ? job.id : *target;
    const auto [files, is_whole] = gather_with_backups(client, job, folder);
    if (files == 0 && job.state != cluster::Job::State::ended)
      fail("job ", job.id, " is ", job.condition(), " and has no checkpoint yet");
    std::cout << files << (files == 1 ? " file is in " : " files are in ") << folder.string() << "\n";
    if (job.state != cluster::Job::State::ended) return is_whole ? 0 : 1;
    for (const cluster::Event& event : job.events) {
      if (event.text.starts_with(cluster::kLinksEvent)) log(event.text);
    }
    if (job.nodes.empty()) log("job ", job.id, " ended before any of its tasks had started");
    if (job.results.size() < job.nodes.size())
      log("the job had lost ", job.nodes.size() - job.results.size(),
          " of its nodes when it ended; of what they wrote, only checkpoints are here");
    int status = is_whole && (job.nodes.empty() || job.results.contains(job.nodes.back())) ? 0 : 1;
    for (const auto& [node, result] : job.results) {
      if (result.problem.empty()) continue;
      log(result.problem);
      status = 1;
    }
    return status;
  });
  verb.add_option("folder,--out", *target, "Folder for the results; by default one named after the job's id");
  return action;
}

}  // namespace covey::cli
