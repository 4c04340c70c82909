#include "cluster/sync_host.h"

#include <fcntl.h>

#include <fstream>
#include <iomanip>

#include "base/files.h"
#include "cluster/process.h"
#include "cluster/sync_channel.h"
#include "state/folder_lock.h"

namespace covey::cluster {
namespace {

namespace fs = std::filesystem;
using Kind = Item::Kind;

/// What each item of a copy was when it was last synced, so that a job's work is known without anyone's clock. An entry
/// is added before its item takes its place, so a sync that is cut short leaves nothing that passes for work.
class Ledger {
 public:
  struct Entry {
    Standing standing = Standing::changed;
    std::string stamp;
    std::string home_stamp;  // Of the launcher's item.
  };

  explicit Ledger(const fs::path& copy) : path_(copy.string() + ".ledger") {
    std::ifstream file(path_);
    std::string header;
    is_new_ = !std::getline(file, header);
    if (!is_new_ && header != kHeader) fail(path_.string(), " was written by a newer Covey; upgrade this one");
    std::string path;
    Entry entry;
    for (int standing = 0;
         file >> standing >> std::quoted(path) >> std::quoted(entry.stamp) >> std::quoted(entry.home_stamp);) {
      entry.standing = static_cast<Standing>(standing);
      entries_[path].push_back(entry);
    }
  }

  [[nodiscard]] Entry entry_for(const Item& item) const {
    if (!entries_.contains(item.path)) return {};
    const std::vector<Entry>& all = entries_.at(item.path);
    const auto found = std::ranges::find(all.rbegin(), all.rend(), item.stamp, &Entry::stamp);
    return found == all.rend() ? Entry{Standing::changed, all.back().stamp, all.back().home_stamp} : *found;
  }

  void add(const std::string& path, const Entry& entry) {
    entries_[path].push_back(entry);
    if (!(std::ofstream(path_, std::ios::app) << line_of(path, entry) << std::flush))
      fail_errno("cannot write " + path_.string());
  }

  /// Leaves one entry for each item.
  void compact(const std::map<std::string, Item>& items) {
    std::string text = cat(kHeader, "\n");
    std::map<std::string, std::vector<Entry>> left;
    for (const auto& [path, item] : items) {
      const Entry entry = is_new_ && !is_work(item) ? Entry{Standing::inherited, item.stamp} : entry_for(item);
      if (entry.stamp.empty()) continue;
      left[path] = {entry.standing == Standing::changed ? entries_.at(path).back() : entry};
      text += line_of(path, left[path].front());
    }
    replace_file(path_, text);
    entries_ = std::move(left);
    is_new_ = false;
  }

 private:
  static constexpr std::string_view kHeader = "covey sync ledger 1";

  // Whether an item is a job's result. With no ledger, any other file may be one that the user has since deleted.
  static bool is_work(const Item& item) {
    const fs::path name = fs::path(item.path).filename();
    return item.kind == Kind::checkpoint || is_journal(item) || name == "metrics.jsonl" || name == "privacy.json";
  }

  static std::string line_of(const std::string& path, const Entry& entry) {
    return cat(static_cast<int>(entry.standing), " ", std::quoted(path), " ", std::quoted(entry.stamp), " ",
               std::quoted(entry.home_stamp), "\n");
  }

  fs::path path_;
  bool is_new_ = false;
  std::map<std::string, std::vector<Entry>> entries_;  // By path, the latest last.
};

class SyncHost {
 public:
  [[noreturn]] void run() {
    write_all(STDOUT_FILENO, kSyncGreeting);
    while (true) {
      const std::string message = channel_.receive();
      Reader reader(message);
      const auto request = reader.get<SyncRequest>();
      const std::string path = reader.get_text();
      switch (request) {
        case SyncRequest::open_copy: open_copy(path); break;
        case SyncRequest::open_folder: root_ = path, ledger_.reset(); break;
        case SyncRequest::list: list(); break;
        case SyncRequest::time: channel_.send(Writer().put(nanoseconds_since_1970()).bytes()); break;
        case SyncRequest::digest: channel_.send(digest_of_file(place_within(root_, path))); break;
        case SyncRequest::exists: channel_.send(fs::exists(root_ / path) ? "yes" : ""); break;
        case SyncRequest::get: channel_.send_item(root_, path); break;
        case SyncRequest::put: put(path); break;
        case SyncRequest::remove: remove(path); break;
        case SyncRequest::record:
          ledger().add(path, {reader.get<Standing>(), reader.get_text(), reader.get_text()});
          break;
        case SyncRequest::remarks: channel_.send(std::exchange(remarks_, {})); break;
      }
    }
  }

 private:
  Ledger& ledger() {
    if (!ledger_) fail("no synced copy is open");
    return *ledger_;
  }

  void open_copy(const std::string& path) {
    root_ = path;
    fs::create_directories(root_);
    fs::permissions(root_, fs::perms::owner_all);
    ledger_.emplace(root_);
  }

  void list() {
    const std::map<std::string, Item> items = scan_folder(root_);
    if (ledger_) ledger_->compact(items);
    for (const auto& [path, item] : items) {
      const Ledger::Entry entry = ledger_ ? ledger_->entry_for(item) : Ledger::Entry();
      Writer message;
      put_item(message, item);
      channel_.send(message.put(entry.standing).put_text(entry.home_stamp).bytes());
    }
    channel_.send("");
  }

  void remark(const std::string& text) {
    constexpr std::size_t kMaxRemarkBytes = 4096;
    if (remarks_.size() < kMaxRemarkBytes) remarks_ += text + "\n";
  }

  void put(const std::string& path) {
    const fs::path place = place_within(root_, path);
    const StagingFolder staging(place.parent_path());
    const Item item = channel_.receive_item(staging.path(), path);
    set_modified(staging.path() / place.filename(), item.modified);
    if (const auto old = describe_item(root_, path); old && old->kind != Kind::empty_folder) {
      const Standing standing = ledger().entry_for(*old).standing;
      if (standing == Standing::inherited ? old->modified > item.modified : standing != Standing::agreed)
        set_aside(*old);
    }
    const auto staged = item.kind == Kind::file ? describe_item(staging.path(), place.filename()) : std::nullopt;
    ledger().add(path, {Standing::agreed, staged.value_or(item).stamp, item.stamp});
    try {
      install_item(item, staging.path(), root_);
    } catch (const std::exception& error) {
      // The job may have no use for this checkpoint, so it still starts.
      if (item.kind != Kind::checkpoint) throw;
      // What is written here later does not descend from the launcher's, and so must not simply replace it.
      ledger().add(path, {Standing::agreed, item.stamp, ""});
      remark(cat("the checkpoint in ", fs::path(path).parent_path().string(), " was not copied: ", error.what()));
    }
  }

  void set_aside(const Item& item) {
    const fs::path place = root_ / item.path;
    const fs::path shelter = (fs::path(root_.string() + ".set-aside") / started_ / item.path).parent_path();
    for (const std::string& name :
         item.kind == Kind::link ? std::vector{place.filename().string()} : files_of(root_, item)) {
      fs::create_directories((shelter / name).parent_path());
      fs::rename(place.parent_path() / name, shelter / name);
    }
    remark(cat("its own ", item.path, " is now in ", fs::absolute(shelter).string()));
  }

  void remove(const std::string& path) {
    const fs::path place = place_within(root_, path);
    const auto item = describe_item(root_, path);
    if (!item || ledger().entry_for(*item).standing != Standing::agreed) return;
    const std::vector<std::string> files = files_of(root_, *item);
    std::error_code is_in_use;
    fs::remove(place, is_in_use);
    for (const std::string& name : files) fs::remove_all(place.parent_path() / *fs::path(name).begin());
    for (fs::path folder = place.parent_path(); folder != root_ && holds_nothing(folder); folder = folder.parent_path())
      fs::remove_all(folder);
  }

  // Whether the folder is empty, apart from what Covey and Python leave behind. A held lock belongs to a running job.
  static bool holds_nothing(const fs::path& folder) {
    return std::ranges::all_of(fs::directory_iterator(folder), [](const fs::path& entry) {
      if (entry.filename() != FolderLock::kFile) return entry.filename() == "__pycache__";
      const net::Fd file(open(entry.c_str(), O_RDWR | O_CLOEXEC));
      struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
      return fcntl(file.get(), F_GETLK, &lock) != 0 || lock.l_type == F_UNLCK;
    });
  }

  SyncChannel channel_{net::Fd(STDIN_FILENO), net::Fd(STDOUT_FILENO)};
  fs::path root_;
  std::optional<Ledger> ledger_;
  std::string started_ = cat(std::time(nullptr));
  std::string remarks_;
};

}  // namespace

int run_sync_host() {
  try {
    SyncHost().run();
  } catch (const SyncBroken&) {
    return 0;  // The launcher has all that it wants, or has gone.
  }
}

}  // namespace covey::cluster
