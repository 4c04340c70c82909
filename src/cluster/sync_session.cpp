#include "cluster/sync_session.h"

#include <csignal>

#include "base/listing.h"
#include "base/log.h"
#include "cluster/hosts.h"
#include "cluster/process.h"

namespace covey::cluster {
namespace {

namespace fs = std::filesystem;
using Kind = Item::Kind;

constexpr std::size_t kMaxItems = 10'000'000;

bool is_link_to_outside(const Item& item) {
  if (item.kind != Kind::link) return false;
  const fs::path target = item.stamp;
  // After a name, which may be a link itself, ".." could lead anywhere.
  return std::ranges::count(target, "..") != std::ranges::count(target.lexically_normal(), "..") ||
         leads_outside((fs::path(item.path).parent_path() / target).lexically_normal());
}

std::string name_of(const Item& item) {
  if (item.kind == Kind::link) return cat(item.path, " (a link to ", item.stamp, ")");
  const fs::path folder = fs::path(item.path).parent_path();
  if (item.kind != Kind::checkpoint) return item.path;
  return cat("the checkpoint of step ", item.step, folder.empty() ? "" : " in ", folder.string());
}

}  // namespace

SyncSession::SyncSession(const std::string& host, double timeout, std::function<void()> interrupt) : host_(host) {
  Pipe requests;
  Pipe answers;
  pid_ = spawn({.arguments = covey_on(host, "sync", timeout),
                .input = requests.read.get(),
                .output = answers.write.get(),
                .detached = true});
  channel_ = std::make_unique<SyncChannel>(std::move(answers.read), std::move(requests.write), std::move(interrupt));
}

SyncSession::~SyncSession() {
  kill(pid_, SIGKILL);
  wait_for_exit(pid_);
}

void SyncSession::ask(SyncRequest request, const std::string& path, const std::string& more) {
  if (!std::exchange(is_greeted_, true)) channel_->skip_to_greeting();
  channel_->send(Writer().put(request).put_text(path).bytes() + more);
}

void SyncSession::open(const Folders& folders) {
  ask(folders.is_copy ? SyncRequest::open_copy : SyncRequest::open_folder, folders.remote);
}

std::map<std::string, SyncSession::Listed> SyncSession::list() {
  ask(SyncRequest::list);
  std::map<std::string, Listed> items;
  for (std::string message; !(message = channel_->receive()).empty();) {
    Reader reader(message);
    const Listed listed{get_item(reader), reader.get<Standing>(), reader.get_text()};
    items[listed.item.path] = listed;
    if (items.size() > kMaxItems) fail("it has more than ", kMaxItems, " files");
  }
  // The time is a separate request, since the list may have waited in buffers.
  ask(SyncRequest::time);
  const auto time_there = Reader(channel_->receive()).get<std::int64_t>();
  clock_offset_ = nanoseconds_since_1970() - time_there;
  for (auto& [path, listed] : items) listed.item.modified += clock_offset_;
  return items;
}

bool SyncSession::exists(const std::string& path) {
  ask(SyncRequest::exists, path);
  return !channel_->receive().empty();
}

bool SyncSession::shares_disk(const Folders& folders) {
  const fs::path& home = folders.home;
  open(folders);
  return fs::is_directory(home) && access(home.c_str(), W_OK) == 0 && exists(StagingFolder(home).path().filename());
}

SyncSession::Fate SyncSession::judge(const Folders& folders, const Listed& listed, const std::optional<Item>& ours,
                                     Chief chief, std::int64_t job_start) {
  const Item& theirs = listed.item;
  const bool is_alike = ours && ours->kind == theirs.kind;
  if (is_alike && theirs.kind != Kind::file && ours->stamp == theirs.stamp) return Fate::same;
  if (is_alike && theirs.kind == Kind::file && ours->bytes == theirs.bytes) {
    ask(SyncRequest::digest, theirs.path);
    if (digest_of_file(folders.home / theirs.path) == channel_->receive()) return Fate::same;
  }
  if (is_link_to_outside(theirs) || (ours && ours->kind == Kind::empty_folder) ||
      (theirs.kind != Kind::checkpoint && is_in_checkpoint(folders.home, theirs.path)))
    return Fate::keep;
  if (!ours || ours->stamp == listed.home_stamp) return Fate::take;
  // Both sides have changed it.
  if (is_journal(theirs) && is_alike) return Fate::merge;
  // If the job had only this chief, no other host can have a newer version of what it wrote.
  const bool is_result = chief == Chief::alone && theirs.modified >= job_start;
  if (theirs.modified <= ours->modified) return theirs.step <= ours->step && !is_result ? Fate::superseded : Fate::keep;
  return theirs.step > ours->step || (theirs.step == ours->step && chief != Chief::never) ? Fate::take : Fate::keep;
}

Item SyncSession::take(const Folders& folders, const std::string& path, bool merges) {
  constexpr int kTries = 3;  // Another job in the same copy may be saving just now.
  const fs::path place = place_within(folders.home, path);
  for (int tried = 1;; ++tried) {
    try {
      const StagingFolder staging(place.parent_path());
      const fs::path staged = staging.path() / place.filename();
      ask(SyncRequest::get, path);
      Item item = channel_->receive_item(staging.path(), path);
      if (is_link_to_outside(item)) fail("it has become a link");
      item.modified += clock_offset_;
      set_modified(staged, item.modified);
      merges ? merge_journals(place, staged) : install_item(item, staging.path(), folders.home);
      ++taken_;
      return item;
    } catch (const SyncBroken&) {
      throw;
    } catch (const Error&) {
      if (tried == kTries) throw;
    }
  }
}

bool SyncSession::fetch_item(const Folders& folders, const Listed& listed, Chief chief, std::int64_t job_start) {
  Item theirs = listed.item;
  place_within(folders.home, theirs.path);
  std::optional<Item> ours = describe_item(folders.home, theirs.path);
  const Fate fate = judge(folders, listed, ours, chief, job_start);
  if (fate == Fate::take || fate == Fate::merge) theirs = take(folders, theirs.path, fate == Fate::merge);
  if (fate == Fate::take) ours = describe_item(folders.home, theirs.path);
  if (fate == Fate::keep) kept_.push_back(name_of(theirs));
  Writer entry;
  entry.put(fate == Fate::keep ? Standing::kept : Standing::agreed).put_text(theirs.stamp);
  entry.put_text(ours && (fate == Fate::take || fate == Fate::same) ? ours->stamp : "");
  if (folders.is_copy) ask(SyncRequest::record, theirs.path, entry.bytes());
  if (fate != Fate::keep || theirs.kind != Kind::checkpoint || theirs.modified < job_start) return true;
  return ours && ours->modified >= job_start && ours->step >= theirs.step;  // This host has a newer one.
}

bool SyncSession::fetch(const Folders& folders, Chief chief, std::int64_t job_start) {
  constexpr std::int64_t kCoarsestClock = 2'000'000'000;  // Of a file system, in nanoseconds.
  constexpr std::size_t kMaxNamed = 5;
  if (!folders.is_copy && shares_disk(folders)) return true;
  open(folders);
  const std::string there = cat(host_, ":", folders.remote);
  bool is_whole = true;
  for (const auto& [path, listed] : list()) {
    if (listed.standing != Standing::changed || listed.item.kind == Kind::empty_folder) continue;
    if (!folders.is_copy && (listed.item.modified < job_start - kCoarsestClock || is_hidden(path))) continue;
    try {
      is_whole = fetch_item(folders, listed, chief, job_start) && is_whole;
    } catch (const SyncBroken&) {
      throw;
    } catch (const std::exception& error) {
      log(name_of(listed.item), " stays in ", there, ", since it cannot be fetched: ", error.what());
      is_whole = false;
    }
  }
  if (taken_ > 0) log("fetched ", counted(std::exchange(taken_, 0), "result"), " from ", host_);
  if (kept_.empty()) return is_whole;
  log(there, " keeps files that conflict with the local ones: ", some_of(kept_, kMaxNamed));
  kept_.clear();
  return is_whole;
}

void SyncSession::send(const Folders& folders, const std::map<std::string, Item>& items) {
  open(folders);
  const std::map<std::string, Listed> theirs = list();
  // Otherwise a chief there would resume from a checkpoint that the user has deleted.
  for (const auto& [path, listed] : theirs) {
    if (listed.standing == Standing::agreed && !items.contains(path)) ask(SyncRequest::remove, path);
  }
  for (const auto& [path, item] : items) {
    const auto found = theirs.find(path);
    // What has changed since the fetch a moment ago is the work of a job that is running there.
    if (found != theirs.end() &&
        (found->second.standing == Standing::changed || found->second.home_stamp == item.stamp))
      continue;
    if (!describe_item(folders.home, path)) continue;
    ask(SyncRequest::put, path);
    channel_->send_item(folders.home, path);
  }
  for (const auto& [path, item] : items) {
    if (std::error_code loop; is_link_to_outside(item) && fs::exists(folders.home / path, loop) && !exists(path))
      log(name_of(item), " leads nowhere on ", host_, ", since --sync copies a link and not its target");
  }
}

void SyncSession::wait() {
  ask(SyncRequest::remarks);
  for (const std::string& remark : split(channel_->receive(), '\n')) {
    if (!remark.empty()) log("on ", host_, ", ", remark);
  }
}

}  // namespace covey::cluster
