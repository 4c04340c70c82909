#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "state/manifest.h"

/// In a job that has a store, checkpoints are copied there too, so that they outlive the disk of whoever saved them.
/// In any other job these do nothing.
namespace covey::checkpoint_mirror {

constexpr std::size_t kMaxFolders = 4;

/// Copies the checkpoint that has just been saved, in the background. The process waits for that before it exits.
void keep(const std::filesystem::path& folder, const Manifest& manifest);
/// Waits until the background copies are complete, unless the store is down.
void flush();

struct Newest {
  std::int64_t step = 0;
  std::int64_t term = 0;
};
/// Returns the highest step and ChiefTerm among the copies, or nothing if there are none or the store is down.
std::optional<Newest> newest();

/// Returns `folder`, or a private download of the store's copy if that is newer. The download lasts until the next call
/// for that folder.
std::filesystem::path locate(const std::filesystem::path& folder);

/// Whether the launcher says that all workers have ended.
bool training_has_ended();
/// Checkpoints are mirrored in every task of a cluster, and under `covey run` once the job trains elastically.
bool is_in_use();
void start_using();

}  // namespace covey::checkpoint_mirror
