#include "base/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include "base/digest.h"
#include "base/text.h"

namespace covey {

std::string read_file(const std::filesystem::path& path, std::size_t limit) {
  std::ifstream file(path, std::ios::binary);
  if (!file) fail_errno("cannot open " + path.string());
  std::string bytes;
  std::array<char, 65536> block{};
  while (file.read(block.data(), block.size()) || file.gcount() > 0) {
    bytes.append(block.data(), file.gcount());
    if (bytes.size() > limit) fail(path.string(), " is larger than the limit of ", limit, " bytes");
  }
  if (file.bad()) fail_errno("cannot read " + path.string());
  return bytes;
}

OutputFile::OutputFile(std::filesystem::path path)
    : path_(std::move(path)), file_(std::fopen(path_.c_str(), "wbe"), &std::fclose) {
  if (!file_) fail_errno("cannot create " + path_.string());
}

void OutputFile::write(std::string_view bytes) {
  if (!bytes.empty() && std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) {
    fail_errno("cannot write " + path_.string());
  }
}

void OutputFile::flush() {
  if (std::fflush(file_.get()) != 0) fail_errno("cannot write " + path_.string());
}

void OutputFile::sync() {
  flush();
  if (fsync(fileno(file_.get())) != 0) fail_errno("cannot write " + path_.string());
}

TemporaryFolder::TemporaryFolder() : pid_(getpid()) {
  std::string name = std::filesystem::temp_directory_path() / "covey-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fail_errno("cannot create " + name);
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  if (getpid() == pid_) std::filesystem::remove_all(path_, ignored);
}

void replace_file(const std::filesystem::path& path, std::string_view bytes) {
  // Each writer has its own draft, so that two at once cannot mix their bytes.
  const std::filesystem::path draft = cat(path.string(), ".", to_hex(random_bytes(4)), ".tmp");
  try {
    OutputFile file(draft);
    file.write(bytes);
    file.sync();
    std::filesystem::rename(draft, path);
  } catch (const std::exception&) {
    unlink(draft.c_str());
    throw;
  }
  sync_folder(std::filesystem::absolute(path).parent_path());
}

void sync_folder(const std::filesystem::path& folder) {
  const int fd = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (fd < 0 && errno == ENOENT) return;  // Another process has removed it, so nothing is left to keep.
  if (fd < 0) fail_errno("cannot open " + folder.string());
  fsync(fd);  // Some file systems cannot sync a folder; their renames are ordered anyway.
  close(fd);
}

}  // namespace covey
