#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace covey {

/// Returns the whole file, and throws if it is longer than `limit` bytes.
std::string read_file(const std::filesystem::path& path, std::size_t limit);

/// A new file whose every failure, a full disk included, is an error that names it.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  void write(std::string_view bytes);
  void flush();
  /// Returns when the bytes are on the disk.
  void sync();

 private:
  std::filesystem::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
};

/// A new folder that only this user can enter. The destructor removes it.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  int pid_;
};

/// After a crash, `path` holds either its old content or all of `bytes`.
void replace_file(const std::filesystem::path& path, std::string_view bytes);

/// Makes the renames done in `folder` survive a power cut.
void sync_folder(const std::filesystem::path& folder);

}  // namespace covey
