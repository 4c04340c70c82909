#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

namespace covey {

/// Identifies a job's chief. Each new chief has a higher term than all before it, so the term acts as a fencing token.
struct ChiefTerm {
  std::string job;
  std::int64_t term = 0;

  /// `first_task` is the cluster's number for rank 0 when the job last started as a whole.
  static std::int64_t term_of(std::int64_t first_task, std::int64_t generation);
  /// A cluster's task belongs to its job. Any other process is a job by itself, until an elastic job says otherwise.
  static ChiefTerm of_this_process();
  static void set_for_this_process(ChiefTerm chief);
};

/// Makes this process's job the owner of a folder until the process ends. Other jobs cannot claim the folder meanwhile.
/// A later chief of the same job can, even from one that is frozen, and the earlier chief is then *superseded*.
///
/// Each job holds a shared lock on its own byte of the file `.lock`, and chiefs append their terms to that file.
class FolderLock {
 public:
  static constexpr const char* kFile = ".lock";
  /// A process that claims more folders than this lets the oldest one go.
  static constexpr std::size_t kMaxHeld = 64;

  /// Creates the folder. Throws if another job owns it, and ends that message with `cure`.
  explicit FolderLock(const std::filesystem::path& folder, std::string_view cure = "save to another folder");

  [[nodiscard]] bool is_superseded() const { return latest_term() > chief_.term; }

 private:
  struct File;

  static std::shared_ptr<File> open(const std::filesystem::path& path);
  [[nodiscard]] std::int64_t latest_term() const;

  ChiefTerm chief_;
  std::shared_ptr<File> file_;
};

}  // namespace covey
