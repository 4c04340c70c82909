#pragma once

#include <array>
#include <filesystem>

#include "state/manifest.h"

namespace covey {

/// Replaces several files at once, on any file system and without touching others in the folder.
///
/// A save writes each file as NAME.next. The rename that makes manifest.json.next appear commits it; the files then
/// take their real names, the manifest last. So while manifest.json.next exists, it is the checkpoint, with each file
/// under whichever name it has reached.
class CheckpointFolder {
 public:
  static constexpr const char* kModel = "model.safetensors";
  static constexpr const char* kOptimizer = "optimizer.safetensors";
  static constexpr const char* kManifest = "manifest.json";
  static constexpr std::array kFiles = {kModel, kOptimizer, kManifest};

  explicit CheckpointFolder(std::filesystem::path folder) : folder_(std::move(folder)) {}

  [[nodiscard]] bool holds_checkpoint() const;
  [[nodiscard]] Manifest read_manifest() const;
  /// Negative if it holds none that can be read.
  [[nodiscard]] std::int64_t step() const;
  /// Replaces the checkpoint in `other`, and returns the manifest. Refuses what is damaged, or changes meanwhile.
  Manifest copy_to(const std::filesystem::path& other) const;
  /// The path of a committed file, once it has been checked against the manifest.
  [[nodiscard]] std::filesystem::path verified(const Manifest& manifest, const std::string& name) const;

  /// Makes the folder, and completes a save that was cut short after its commit.
  void begin_save() const;
  [[nodiscard]] std::filesystem::path draft(const std::string& name) const { return folder_ / (name + ".next"); }
  void commit(const Manifest& manifest) const;

 private:
  [[nodiscard]] std::filesystem::path committed(const std::string& name) const;
  void verify(const Manifest& manifest, const std::string& name, const std::filesystem::path& path) const;
  void settle() const;

  std::filesystem::path folder_;
};

}  // namespace covey
