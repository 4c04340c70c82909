#include "covey/follower.h"

#include <cmath>
#include <iomanip>
#include <thread>

#include "base/elements.h"
#include "base/files.h"
#include "base/text.h"
#include "base/time.h"
#include "state/checkpoint_folder.h"
#include "state/checkpoint_mirror.h"
#include "state/folder_lock.h"

namespace covey {

namespace fs = std::filesystem;

struct Follower::State {
  fs::path folder;
  std::function<void()> interrupt;
  TemporaryFolder copy;
  std::string seen;
  std::string problem;

  std::optional<Checkpoint> look() {
    const CheckpointFolder source(checkpoint_mirror::locate(folder));
    try {
      if (!source.holds_checkpoint() || source.read_manifest().to_json() == seen) return std::nullopt;
      const Manifest manifest = source.copy_to(copy.path());
      seen = manifest.to_json();
      problem.clear();
      return Checkpoint{copy.path(), manifest.step};
    } catch (const std::exception& error) {  // The chief may be replacing it right now.
      problem = error.what();
      return std::nullopt;
    }
  }
};

Follower::Follower(fs::path folder, std::function<void()> interrupt)
    : state_(std::make_unique<State>(std::move(folder), std::move(interrupt))) {}
Follower::Follower(Follower&&) noexcept = default;
Follower::~Follower() = default;

std::optional<Follower::Checkpoint> Follower::next(double patience) {
  for (const Deadline deadline(std::min(patience, 1e9));; std::this_thread::sleep_for(Seconds(0.2))) {
    const bool is_last_look =
        checkpoint_mirror::is_in_use() ? checkpoint_mirror::training_has_ended() : deadline.passed();
    if (auto checkpoint = state_->look()) return checkpoint;
    if (is_last_look && !state_->problem.empty()) fail(state_->problem);
    if (is_last_look) return std::nullopt;
    if (state_->interrupt) state_->interrupt();
  }
}

bool Follower::export_if_best(double score, const fs::path& folder) {
  const fs::path record = folder / "score.txt";
  if (std::isnan(score)) return false;
  const FolderLock lock(folder, "export to another folder");  // First, so that the score cannot change once it is read.
  if (lock.is_superseded() || (fs::exists(record) && parse_number<double>(read_file(record, kKiB)) >= score))
    return false;
  CheckpointFolder(state_->copy.path()).copy_to(folder);
  replace_file(record, cat(std::setprecision(17), score, "\n"));
  return true;
}

}  // namespace covey
