#include "state/checkpoint_mirror.h"

#include <condition_variable>

#include "base/digest.h"
#include "base/fault_point.h"
#include "base/files.h"
#include "base/log.h"
#include "base/outputs.h"
#include "base/parallel.h"
#include "group/discovery.h"
#include "group/job_keys.h"
#include "net/control.h"
#include "state/checkpoint_folder.h"
#include "state/checkpoint_record.h"
#include "state/folder_lock.h"

namespace covey::checkpoint_mirror {
namespace {

namespace fs = std::filesystem;
using store::Table;

// Returns a name for the folder that is the same on all hosts, even if the job runs in different folders there.
std::string name_of(const fs::path& folder) {
  const fs::path whole = (fs::absolute(folder) / "").lexically_normal().parent_path();
  const fs::path inside = whole.lexically_relative(fs::current_path());
  return inside.empty() || *inside.begin() == ".." ? whole : inside;
}

class Mirror {
 public:
  explicit Mirror(GroupOptions options)
      : options_(std::move(options)), keys_(options_.job), store_(connect_to_store(options_)) {}

  ~Mirror() {
    if (!thread_.joinable()) return;
    if (getpid() != pid_) {
      thread_.detach();
      return;
    }
    {
      const std::scoped_lock lock(mutex_);
      last_call_ = Deadline(options_.timeout);
    }
    changed_.notify_all();
    thread_.join();
  }

  void keep(const fs::path& folder, const Manifest& manifest) {
    Upload upload{.folder = name_of(folder), .step = manifest.step, .term = ChiefTerm::of_this_process().term};
    // An open file keeps its content when the next save takes its name.
    for (const char* name : CheckpointFolder::kFiles) upload.files[name].open(folder / name, std::ios::binary);
    if (std::ifstream record(folder / CheckpointFolder::kPrivacyRecord); record)
      upload.files[CheckpointFolder::kPrivacyRecord] = std::move(record);
    // A chief that was frozen since its commit may have opened its successor's files.
    if (CheckpointFolder(folder).read_manifest().to_json() != manifest.to_json()) return;
    std::uintmax_t bytes = 0;
    for (const auto& [name, file] : manifest.files) bytes += file.bytes;
    if (bytes > store::kMaxBundleBytes) return log(folder.string(), " is too large for a copy in the store");
    const std::scoped_lock lock(mutex_);
    std::erase_if(waiting_, [&](const Upload& older) { return older.folder == upload.folder; });
    if (waiting_.size() == kMaxFolders) waiting_.pop_front();
    waiting_.push_back(std::move(upload));
    if (!thread_.joinable()) thread_ = start_background_thread([this] { run(); });
    changed_.notify_all();
  }

  void flush() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return is_failing_ || (waiting_.empty() && !is_sending_); });
  }

  std::optional<Newest> newest() {
    std::optional<Newest> found;
    try {
      for (const auto& copy : store::read_record<StoredCheckpoints>(*store_, Table::live, keys_.checkpoints).all) {
        const Newest so_far = found.value_or(Newest());
        found = Newest{std::max(so_far.step, copy.step), std::max(so_far.term, copy.term)};
      }
    } catch (const store::Unavailable&) {
      return std::nullopt;
    }
    return found;
  }

  // Starting from nothing, because the store was down for a moment, would throw the job's work away.
  fs::path locate(const fs::path& folder) {
    for (const Deadline deadline(options_.start_timeout);; std::this_thread::sleep_for(Seconds(0.02))) {
      try {
        return try_locating(folder);
      } catch (const std::exception& error) {
        if (deadline.passed()) fail("cannot get the latest checkpoint of ", folder.string(), ": ", error.what());
      }
    }
  }

  bool training_has_ended() {
    try {
      return store_->get(Table::live, keys_.ended).has_value();
    } catch (const store::Unavailable&) {
      return false;
    }
  }

 private:
  struct Upload {
    std::string folder;
    std::int64_t step = 0;
    std::int64_t term = 0;
    std::map<std::string, std::ifstream> files;
  };
  struct Copy {
    store::Bundle bundle;
    TemporaryFolder folder;
  };

  fs::path try_locating(const fs::path& folder) {
    const auto stored = store::read_record<StoredCheckpoints>(*store_, Table::live, keys_.checkpoints).all;
    const auto found = std::ranges::find(stored, name_of(folder), &StoredCheckpoint::folder);
    const std::int64_t own_step = CheckpointFolder(folder).step();
    const bool takes_stored = found != stored.end() && found->step > own_step;
    if (!takes_stored && (!options_.joins || own_step < 0)) return folder;
    std::unique_ptr<Copy>& copy = copies_[name_of(folder)];
    if (takes_stored && copy && copy->bundle == found->bundle) return copy->folder.path();
    auto fresh = std::make_unique<Copy>(takes_stored ? found->bundle : store::Bundle());
    if (takes_stored) store::unpack(*store_, found->bundle, fresh->folder.path());
    // A worker that joins may share the folder with a chief who is saving there right now.
    if (!takes_stored) CheckpointFolder(folder).copy_to(fresh->folder.path());
    copy = std::move(fresh);
    return copy->folder.path();
  }

  void run() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return last_call_ || !waiting_.empty(); });
      if (waiting_.empty()) return;
      Upload upload = std::move(waiting_.front());
      waiting_.pop_front();
      is_sending_ = true;
      lock.unlock();
      try {
        send(upload);
        lock.lock();
        is_sending_ = is_failing_ = false;
        changed_.notify_all();
      } catch (const std::exception& error) {
        lock.lock();
        if (!std::exchange(is_failing_, true)) log(upload.folder, " has no copy in the store yet: ", error.what());
        changed_.notify_all();
        changed_.wait_for(lock, Seconds(1), [] { return false; });
        if (last_call_ && last_call_->passed()) return;
        if (std::ranges::count(waiting_, upload.folder, &Upload::folder) == 0) waiting_.push_front(std::move(upload));
      }
    }
  }

  void send(Upload& upload) {
    store::Packer packer(*store_);
    for (auto& [name, file] : upload.files) {
      const auto size = file.seekg(0, std::ios::end).tellg();
      packer.add(name, file.seekg(0), size);
    }
    const StoredCheckpoint fresh{upload.folder, upload.step, packer.finish(), writer_, upload.term};
    fault_point(FaultPoint::save_uploaded);
    std::vector<store::Bundle> dropped;
    store::update(*store_, Table::live, keys_.checkpoints, [&](const store::Value& text) {
      auto stored = text ? store::from_record<StoredCheckpoints>(*text) : StoredCheckpoints();
      dropped.clear();
      auto old = std::ranges::find(stored.all, fresh.folder, &StoredCheckpoint::folder);
      if (old != stored.all.end() && old->writer != writer_ &&
          std::pair(old->term, old->step) > std::pair(fresh.term, fresh.step)) {  // This chief has been replaced.
        dropped.push_back(fresh.bundle);
        return store::to_record(stored);
      }
      if (old == stored.all.end() && stored.all.size() == kMaxFolders) old = stored.all.begin();
      if (old != stored.all.end()) {
        if (old->bundle != fresh.bundle) dropped.push_back(old->bundle);
        stored.all.erase(old);
      }
      stored.all.push_back(fresh);
      return store::to_record(stored);
    });
    for (const store::Bundle& bundle : dropped) store::remove(*store_, bundle);
  }

  GroupOptions options_;
  JobKeys keys_;
  std::shared_ptr<store::Store> store_;
  std::map<std::string, std::unique_ptr<Copy>> copies_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Upload> waiting_;
  bool is_sending_ = false;
  bool is_failing_ = false;
  std::optional<Deadline> last_call_;
  std::string writer_ = to_hex(random_bytes(8));  // Also starts OpenSSL, which then ends after this does.
  int pid_ = getpid();
  std::thread thread_;
};

std::atomic<bool> is_wanted = false;

Mirror& mirror() {
  static Mirror of_process(discover_settings(get_variable));
  return of_process;
}

}  // namespace

bool is_in_use() { return get_variable("COVEY_STORE") && (is_wanted || get_variable("COVEY_STORE_KEY")); }
void start_using() { is_wanted = true; }

void keep(const fs::path& folder, const Manifest& manifest) {
  report_output(folder);
  if (is_in_use()) mirror().keep(folder, manifest);
}

void flush() {
  if (is_in_use()) mirror().flush();
}

std::optional<Newest> newest() { return is_in_use() ? mirror().newest() : std::nullopt; }

fs::path locate(const fs::path& folder) { return is_in_use() ? mirror().locate(folder) : folder; }

bool training_has_ended() { return is_in_use() && mirror().training_has_ended(); }

}  // namespace covey::checkpoint_mirror
