#include <CLI/CLI.hpp>
#include <iostream>
#include <set>

#include "base/log.h"
#include "cli/cluster_verbs.h"
#include "group/job_keys.h"
#include "state/checkpoint_record.h"

namespace covey::cli {
namespace {

namespace fs = std::filesystem;

// In the order in which they may write over each other.
std::vector<cluster::Result> results_of(const cluster::Client& client, const cluster::Job& job) {
  std::vector<cluster::Result> results;
  for (const std::string& node : job.nodes) {
    if (job.results.contains(node)) results.push_back(job.results.at(node));
  }
  // Unless the chief's node has sent its own, those of other nodes are from before it became the chief.
  std::vector<cluster::Result> checkpoints = job.checkpoints;
  for (const auto& copy :
       store::read_record<StoredCheckpoints>(client.store(), store::Table::live, JobKeys(job.id).checkpoints).all)
    checkpoints.push_back({"", copy.folder, copy.bundle});
  const bool has_chiefs = !job.nodes.empty() && job.results.contains(job.nodes.back());
  results.insert(results.end() - (has_chiefs ? 1 : 0), checkpoints.begin(), checkpoints.end());
  std::erase_if(results, [](const cluster::Result& result) { return result.bundle.blobs == 0; });
  return results;
}

}  // namespace

Action define_fetch(CLI::App& verb) {
  auto target = std::make_shared<std::string>();
  verb.footer("They are the files that its tasks wrote in their folder. Of a running job, they are its checkpoints.");
  Action action = with_job(verb, [target](const cluster::Client& client, const cluster::Job& job) {
    const fs::path folder = target->empty() ? job.id : *target;
    std::set<fs::path> files;
    for (const cluster::Result& result : results_of(client, job)) {
      const fs::path inside = fs::path(result.folder).relative_path();
      for (const std::string& name : store::unpack(client.store(), result.bundle, folder, inside)) files.insert(name);
    }
    if (files.empty() && job.state != cluster::Job::State::ended)
      fail("job ", job.id, " is ", job.condition(), " and has no checkpoint yet");
    std::cout << files.size() << (files.size() == 1 ? " file is in " : " files are in ") << folder.string() << "\n";
    if (job.state != cluster::Job::State::ended) return 0;
    if (job.nodes.empty()) log("job ", job.id, " ended before any of its tasks had started");
    if (job.results.size() < job.nodes.size())
      log(job.nodes.size() - job.results.size(),
          " of the job's nodes were gone when it ended; of what they wrote, only checkpoints are here");
    int status = job.nodes.empty() || job.results.contains(job.nodes.back()) ? 0 : 1;
    for (const auto& [node, result] : job.results) {
      if (result.problem.empty()) continue;
      log(result.problem);
      status = 1;
    }
    return status;
  });
  verb.add_option("folder,--out", *target, "Where they go; by default one named after the job's id");
  return action;
}

}  // namespace covey::cli
