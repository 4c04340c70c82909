#include "state/folder_lock.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <deque>
#include <fstream>
#include <mutex>
#include <thread>

#include "base/digest.h"
#include "base/elements.h"
#include "base/environment.h"
#include "base/text.h"
#include "base/time.h"
#include "net/fd.h"

namespace covey {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLineVersion = "1";
// A process that has just been killed takes a moment to lose its locks.
constexpr double kPatienceSeconds = 2;

std::mutex mutex;

ChiefTerm chief_from_environment() {
  const auto job = get_variable("COVEY_JOB");
  if (!job || !get_variable("COVEY_STORE_KEY")) return {to_hex(random_bytes(8))};
  const auto number = [](const char* name) {
    return parse_number<std::int64_t>(get_variable(name).value_or("")).value_or(0);
  };
  return {*job, ChiefTerm::term_of(number("COVEY_TASK") - number("RANK"), 0)};
}

// It is never destroyed, since a survivor may save while its process exits.
ChiefTerm& own_chief() {
  static auto& chief = *new ChiefTerm(chief_from_environment());
  return chief;
}

bool is_ancestor(pid_t candidate) {
  for (pid_t pid = getppid(); pid > 1;) {
    if (pid == candidate) return true;
    std::ifstream status(cat("/proc/", pid, "/status"));
    pid = 0;
    for (std::string word; pid == 0 && status >> word;) {
      if (word == "PPid:") status >> pid;
    }
  }
  return false;
}

// Returns a process of another job that holds the file, and then holds nothing itself. A process that started this one
// does not count, since a script may prepare a checkpoint and launch the job that goes on from it.
std::optional<pid_t> lock_or_find_owner(int fd, const std::string& job) {
  const off_t own_byte = off_t{checksum(job)} + 1;
  struct flock own = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = own_byte, .l_len = 1};
  // Where the file system has no locks, two jobs can both save, but their drafts still keep each save whole.
  if (fcntl(fd, F_SETLK, &own) != 0 && errno != EAGAIN && errno != EACCES) return std::nullopt;
  for (const auto& [start, length] : {std::pair<off_t, off_t>(0, own_byte), {own_byte + 1, 0}}) {
    struct flock other = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
    if (fcntl(fd, F_GETLK, &other) != 0 || other.l_type == F_UNLCK || is_ancestor(other.l_pid)) continue;
    own.l_type = F_UNLCK;
    fcntl(fd, F_SETLK, &own);
    return other.l_pid;
  }
  return std::nullopt;
}

}  // namespace

std::int64_t ChiefTerm::term_of(std::int64_t first_task, std::int64_t generation) {
  constexpr std::int64_t kGenerationsInAStart = 1'000'000'000;
  return std::max<std::int64_t>(first_task, 0) * kGenerationsInAStart + generation;
}

ChiefTerm ChiefTerm::of_this_process() {
  const std::scoped_lock lock(mutex);
  return own_chief();
}

void ChiefTerm::set_for_this_process(ChiefTerm chief) {
  const std::scoped_lock lock(mutex);
  own_chief() = std::move(chief);
}

struct FolderLock::File {
  net::Fd fd;
  dev_t device = 0;
  ino_t inode = 0;
};

// POSIX locks suit here because a forked data loader does not inherit them. But closing any descriptor of a file drops
// them, so the process keeps one descriptor for each file.
std::shared_ptr<FolderLock::File> FolderLock::open(const fs::path& path) {
  static auto& held = *new std::deque<std::shared_ptr<File>>;
  const std::scoped_lock lock(mutex);
  struct stat status = {};
  const auto is_same = [&](const auto& file) { return file->device == status.st_dev && file->inode == status.st_ino; };
  if (const auto found = stat(path.c_str(), &status) == 0 ? std::ranges::find_if(held, is_same) : held.end();
      found != held.end()) {
    std::rotate(found, found + 1, held.end());
    return held.back();
  }
  net::Fd fd(::open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!fd || fstat(fd.get(), &status) != 0) fail_errno("cannot write " + path.string());
  if (held.size() == kMaxHeld) held.pop_front();
  return held.emplace_back(std::make_shared<File>(std::move(fd), status.st_dev, status.st_ino));
}

FolderLock::FolderLock(const fs::path& folder, std::string_view cure) : chief_(ChiefTerm::of_this_process()) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail("cannot create ", folder.string(), ": ", error.message());
  file_ = open(folder / kFile);
  const int fd = file_->fd.get();
  for (const Deadline deadline(kPatienceSeconds); const auto owner = lock_or_find_owner(fd, chief_.job);) {
    if (deadline.passed()) {
      fail("another run is using ", folder.string(), *owner > 0 ? cat(" (process ", *owner, ")") : "",
           "; end that run, or ", cure);
    }
    // Two jobs that come at the same moment both step back, and the random pause lets one of them win.
    std::this_thread::sleep_for(Seconds(1e-4 * static_cast<unsigned char>(random_bytes(1)[0])));
  }
  if (chief_.term <= latest_term()) return;
  // The line break comes first, so that a line which a full disk cut short spoils no other.
  const std::string line = cat("\n", kLineVersion, " ", chief_.job, " ", chief_.term);
  if (write(fd, line.data(), line.size()) != std::ssize(line)) fail_errno("cannot write " + (folder / kFile).string());
  fsync(fd);  // Other hosts of a network file system then see it.
}

std::int64_t FolderLock::latest_term() const {
  constexpr off_t kBytesRead = 64 * kKiB;
  const int fd = file_->fd.get();
  std::string tail(kBytesRead, '\0');
  const off_t start = std::max<off_t>(0, lseek(fd, 0, SEEK_END) - kBytesRead);
  tail.resize(std::max<ssize_t>(0, pread(fd, tail.data(), tail.size(), start)));
  const std::string prefix = cat(kLineVersion, " ", chief_.job, " ");
  std::int64_t latest = 0;
  for (const std::string& line : split(tail, '\n')) {
    if (line.starts_with(prefix))
      latest = std::max(latest, parse_number<std::int64_t>(line.substr(prefix.size())).value_or(0));
  }
  return latest;
}

}  // namespace covey
