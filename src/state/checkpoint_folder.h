#pragma once

#include <array>
#include <filesystem>
#include <fstream>
#include <functional>

#include "state/manifest.h"

namespace covey {

/// Replaces several files at once, on any file system and without touching others in the folder.
///
/// A save writes its files in a *draft* folder of its own, `.save2-ID`. The rename that gives the draft a manifest.json
/// commits it. The files then move up, the manifest last. So a draft that has a manifest is the checkpoint, with each
/// file in whichever place it has reached.
///
/// A writer changes the checkpoint only by renaming files out of drafts. The next writer first completes or removes all
/// drafts, so a frozen writer that wakes has nothing left to rename.
class CheckpointFolder {
 public:
  static constexpr const char* kModel = "model.safetensors";
  static constexpr const char* kOptimizer = "optimizer.safetensors";
  static constexpr const char* kManifest = "manifest.json";
  static constexpr std::array kFiles = {kModel, kOptimizer, kManifest};
  static constexpr const char* kPrivacyRecord = "privacy.json";

  /// Writes kModel and kOptimizer in the folder that it is given, and returns their manifest.
  using WriteFiles = std::function<Manifest(const std::filesystem::path& draft)>;

  explicit CheckpointFolder(std::filesystem::path folder) : folder_(std::move(folder)) {}

  [[nodiscard]] bool holds_checkpoint() const;
  /// Like holds_checkpoint(), but throws if a checkpoint has lost its manifest.
  [[nodiscard]] bool can_resume() const;
  [[nodiscard]] Manifest read_manifest() const;
  /// Returns the checkpoint's step, or a negative number if there is no readable checkpoint.
  [[nodiscard]] std::int64_t step() const;
  /// Replaces the checkpoint in `other`, and returns the manifest. Refuses what is damaged, or changes meanwhile.
  Manifest copy_to(const std::filesystem::path& other) const;
  /// Opens a committed file, and checks it against the manifest. A later save does not change what the stream reads.
  [[nodiscard]] std::ifstream open_verified(const Manifest& manifest, const std::string& name) const;

  /// Saves under the folder's FolderLock. Returns false if a later chief of this job has taken the folder over. A save
  /// that fails leaves the old checkpoint, and no draft.
  [[nodiscard]] bool replace(const WriteFiles& write) const;

 private:
  [[nodiscard]] std::vector<std::filesystem::path> drafts() const;
  [[nodiscard]] std::filesystem::path committed(const std::string& name) const;
  [[nodiscard]] std::filesystem::path version_1_draft(const std::string& name) const;
  void verify(const Manifest& manifest, const std::string& name, std::istream& file) const;
  void move_up(const std::filesystem::path& from, const std::string& name) const;
  void complete(const std::filesystem::path& draft) const;
  void complete_or_remove(const std::filesystem::path& draft) const;
  void complete_or_remove_version_1() const;

  std::filesystem::path folder_;
};

}  // namespace covey
