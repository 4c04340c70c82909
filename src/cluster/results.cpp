#include "cluster/results.h"

#include <set>

#include "base/log.h"
#include "group/job_keys.h"
#include "state/checkpoint_record.h"

namespace covey::cluster {
namespace {

namespace fs = std::filesystem;

// Returns the job's own results in the order to unpack them, since later ones may overwrite earlier ones.
std::vector<Result> results_of(const ClusterClient& client, const Job& job) {
  std::vector<Result> results;
  for (const std::string& node : job.nodes) {
    if (job.results.contains(node)) results.push_back(job.results.at(node));
  }
  // Unless the chief's node has sent its own, those of other nodes are from before it became the chief.
  std::vector<Result> checkpoints = job.checkpoints;
  for (const auto& copy :
       store::read_record<StoredCheckpoints>(client.store(), store::Table::live, JobKeys(job.id).checkpoints).all)
    checkpoints.push_back({"", copy.folder, copy.bundle});
  const bool has_chiefs = !job.nodes.empty() && job.results.contains(job.nodes.back());
  results.insert(results.end() - (has_chiefs ? 1 : 0), checkpoints.begin(), checkpoints.end());
  std::erase_if(results, [](const Result& result) { return result.bundle.blobs == 0; });
  return results;
}

// Merges the nodes' results. Each checkpoint comes whole from one node: the one that reached the highest step.
class Gathering {
 public:
  Gathering(fs::path folder, Backups* backups) : folder_(std::move(folder)), backups_(backups) {}

  void add(store::Store& store, const Result& result, bool is_inherited) {
    const StagingFolder staging(folder_);
    store::unpack(store, result.bundle, staging.path(), fs::path(result.folder).relative_path());
    for (const auto& [path, item] : scan_folder(staging.path())) {
      const fs::path staged = staging.path() / path;
      if (item.kind == Item::Kind::checkpoint) {
        add_checkpoint(item, staged.parent_path());
      } else if (is_journal(item) && files_.contains(path)) {
        merge_journals(folder_ / path, staged);
      } else if (!files_.contains(path) || !is_in_checkpoint(folder_, path)) {
        // A job that continues another has itself rewritten what it inherited.
        const bool is_outdated = inherited_.erase(path) > 0;
        if (backups_ != nullptr && item.kind == Item::Kind::file && !is_outdated)
          backups_->keep_file(place_within(folder_, path), staged);
        install_item(item, staged.parent_path(), folder_);
        files_.insert(path);
        if (is_inherited) inherited_.insert(path);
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
  void add_checkpoint(const Item& item, const fs::path& staged) {
    if (steps_.contains(item.path) && steps_[item.path] > item.step) return;
    const fs::path inside = fs::path(item.path).parent_path();
    try {
      if (backups_ != nullptr) backups_->keep_checkpoint(folder_, item);
      install_item(item, staged, folder_);
    } catch (const std::exception& error) {
      refused_.emplace_back(item.path, item.step);
      return log("a checkpoint of step ", item.step, " for ", (folder_ / inside).string(),
                 " is left out: ", error.what());
    }
    steps_[item.path] = item.step;
    for (const std::string& name : files_of(folder_, item)) files_.insert(inside / name);
  }

  fs::path folder_;
  Backups* backups_;
  std::set<fs::path> files_;
  std::set<fs::path> inherited_;
  std::map<std::string, std::int64_t> steps_;  // By the manifest's path.
  std::vector<std::pair<std::string, std::int64_t>> refused_;
};

}  // namespace

Gathered gather_results(const ClusterClient& client, const Job& job, const fs::path& folder, Backups* backups) {
  Gathering gathering(folder, backups);
  if (job.inherited.blobs > 0) gathering.add(client.store(), {.bundle = job.inherited}, true);
  for (const Result& result : results_of(client, job)) gathering.add(client.store(), result, false);
  return {gathering.files(), gathering.is_whole()};
}

}  // namespace covey::cluster
