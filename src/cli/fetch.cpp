#include <CLI/CLI.hpp>
#include <iostream>
#include <set>

#include "base/log.h"
#include "cli/cluster_verbs.h"
#include "cluster/folder_tree.h"
#include "group/job_keys.h"
#include "state/checkpoint_record.h"

namespace covey::cli {
namespace {

namespace fs = std::filesystem;

// Returns the results in the order to unpack them, since later ones may overwrite earlier ones.
std::vector<cluster::Result> results_of(const cluster::ClusterClient& client, const cluster::Job& job) {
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

// Merges the nodes' results. Each checkpoint comes whole from one node: the one that reached the highest step.
class Gathering {
 public:
  explicit Gathering(fs::path folder) : folder_(std::move(folder)) {}

  void add(store::Store& store, const cluster::Result& result) {
    const cluster::StagingFolder staging(folder_);
    store::unpack(store, result.bundle, staging.path(), fs::path(result.folder).relative_path());
    for (const auto& [path, item] : cluster::scan_folder(staging.path())) {
      const fs::path staged = staging.path() / path;
      if (item.kind == cluster::Item::Kind::checkpoint) {
        add_checkpoint(item, staged.parent_path());
      } else if (cluster::is_journal(item) && files_.contains(path)) {
        cluster::merge_journals(folder_ / path, staged);
      } else if (!files_.contains(path) || !cluster::is_in_checkpoint(folder_, path)) {
        cluster::install_item(item, staged.parent_path(), folder_);
        files_.insert(path);
      }
    }
  }

  [[nodiscard]] std::size_t files() const { return files_.size(); }
  /// Whether no checkpoint was refused that would have been the furthest.
  [[nodiscard]] bool is_whole() const {
    return std::ranges::all_of(
        refused_, [&](const auto& one) { return steps_.contains(one.first) && steps_.at(one.first) >= one.second; });
  }

 private:
  void add_checkpoint(const cluster::Item& item, const fs::path& staged) {
    if (steps_.contains(item.path) && steps_[item.path] > item.step) return;
    const fs::path inside = fs::path(item.path).parent_path();
    try {
      cluster::install_item(item, staged, folder_);
    } catch (const std::exception& error) {
      refused_.emplace_back(item.path, item.step);
      return log("a checkpoint of step ", item.step, " for ", (folder_ / inside).string(),
                 " is left out: ", error.what());
    }
    steps_[item.path] = item.step;
    for (const std::string& name : cluster::files_of(folder_, item)) files_.insert(inside / name);
  }

  fs::path folder_;
  std::set<fs::path> files_;
  std::map<std::string, std::int64_t> steps_;  // By the manifest's path.
  std::vector<std::pair<std::string, std::int64_t>> refused_;
};

}  // namespace

Action define_fetch(CLI::App& verb) {
  auto target = std::make_shared<std::string>();
  verb.footer("The results are the files that the job wrote in its folder. A running job gives only its checkpoints.");
  Action action = with_job(verb, [target](const cluster::ClusterClient& client, const cluster::Job& job) {
    const fs::path folder = target->empty() ? job.id : *target;
    Gathering gathering(folder);
    for (const cluster::Result& result : results_of(client, job)) gathering.add(client.store(), result);
    const std::size_t files = gathering.files();
    if (files == 0 && job.state != cluster::Job::State::ended)
      fail("job ", job.id, " is ", job.condition(), " and has no checkpoint yet");
    std::cout << files << (files == 1 ? " file is in " : " files are in ") << folder.string() << "\n";
    if (job.state != cluster::Job::State::ended) return gathering.is_whole() ? 0 : 1;
    for (const cluster::Event& event : job.events) {
      if (event.text.starts_with(cluster::kLinksEvent)) log(event.text);
    }
    if (job.nodes.empty()) log("job ", job.id, " ended before any of its tasks had started");
    if (job.results.size() < job.nodes.size())
      log(job.nodes.size() - job.results.size(),
          " of the job's nodes were gone when it ended; of what they wrote, only checkpoints are here");
    int status = gathering.is_whole() && (job.nodes.empty() || job.results.contains(job.nodes.back())) ? 0 : 1;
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
