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
/// Waits for those copies, unless the store is down.
void flush();

struct Newest {
  std::int64_t step = 0;
  std::int64_t term = 0;
};
/// The highest step and the highest ChiefTerm among the copies. Nothing if there are none, or the store is down.
std::optional<Newest> newest();

/// `folder`; or a private copy of what the store has for it, if that is further on. Such a copy lasts until the next
/// call for that folder.
std::filesystem::path locate(const std::filesystem::path& folder);

/// Whether the launcher says that all workers have ended.
bool training_has_ended();
/// So it is in every task of a cluster; under `covey run`, once the job trains elastically.
bool is_in_use();
void start_using();

}  // namespace covey::checkpoint_mirror
