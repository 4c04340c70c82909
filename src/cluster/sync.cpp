#include "cluster/sync.h"

#include <fcntl.h>
#include <sys/file.h>

#include <csignal>
#include <thread>

#include "base/digest.h"
#include "base/environment.h"
#include "base/log.h"
#include "base/time.h"

namespace covey::cluster {
namespace {

namespace fs = std::filesystem;

bool is_within(const fs::path& path, const fs::path& folder) {
  return !leads_outside(path.lexically_normal().lexically_relative((folder / "").lexically_normal().parent_path()));
}

// The folder that the user has named for the run, if any.
std::string out_of(const Launch& job) {
  if (!job.out.empty()) return job.out;
  return job.variables.contains("COVEY_OUT") ? job.variables.at("COVEY_OUT") : get_variable("COVEY_OUT").value_or("");
}

}  // namespace

fs::path working_folder(const Launch& job, const std::string& host) {
  constexpr std::size_t kHashLetters = 8;
  if (job.sync.empty() || host.empty()) return fs::absolute(job.sync.empty() ? "." : job.sync);
  const fs::path source = fs::canonical(job.sync);
  return cat(".cache/covey/sync/", source.filename().string(), "-",
             Sha256().add(source.string()).hex().substr(0, kHashLetters));
}

Sync::Sync(const Launch& job, std::vector<std::string> hosts, double timeout, const Signals& signals)
    : job_(job),
      hosts_(std::move(hosts)),
      timeout_(timeout),
      signals_(signals),
      home_(fs::canonical(working_folder(job, ""))) {}

void Sync::check_signals() const {
  while (const auto number = signals_.next()) {
    if (*number != SIGPIPE) throw SyncInterrupted(*number);
  }
}

std::unique_ptr<SyncSession> Sync::connect(const std::string& host) const {
  return std::make_unique<SyncSession>(host, timeout_, [this] { check_signals(); });
}

// Jobs that are launched from one folder take turns to sync it.
net::Fd Sync::lock_home() const {
  net::Fd lock(open(home_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  for (bool has_said = false; flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;) {
    if (!std::exchange(has_said, true)) log("waiting for another launcher to finish its sync of ", home_.string());
    check_signals();
    std::this_thread::sleep_for(Seconds(0.05));
  }
  return lock;
}

void Sync::send() {
  if (job_.sync.empty() || hosts_.empty()) return;
  const net::Fd lock = lock_home();
  std::map<std::string, std::unique_ptr<SyncSession>> sessions;
  const auto on_each_host = [&](const std::function<void(SyncSession&, const SyncSession::Folders&)>& action) {
    for (const std::string& host : hosts_) {
      try {
        if (!sessions[host]) sessions[host] = connect(host);
        action(*sessions[host], {home_, working_folder(job_, host)});
      } catch (const SyncInterrupted&) {
        throw;
      } catch (const Error& error) {
        fail("cannot copy ", home_.string(), " to ", host, ": ", error.what());
      }
    }
  };
  on_each_host([&](SyncSession& session, const SyncSession::Folders& folders) {
    if (!session.fetch(folders, SyncSession::Chief::among_others, nanoseconds_since_1970()))
      fail("it holds results of an earlier job; fix the problem in the line above, or remove them from that host");
    session.wait();  // Hosts may share their home folder, and so the copy.
  });
  const std::map<std::string, Item> items = scan_folder(home_);
  on_each_host([&](SyncSession& session, const SyncSession::Folders& folders) {
    session.send(folders, items);
    session.wait();
  });
  job_start_ = nanoseconds_since_1970();
}

void Sync::note_output(const std::string& host, std::string_view folder) {
  constexpr std::size_t kMaxOutputs = 100'000;
  chiefs_.insert(host);
  if (outputs_[host].size() < kMaxOutputs) outputs_[host].insert(fs::path(folder).lexically_normal());
}

// A host could name any path, so a folder is fetched only if the user has named it too.
Sync::Written Sync::folders_on(const std::string& host) const {
  const fs::path remote = working_folder(job_, host);
  const std::string out = out_of(job_);
  Written written;
  std::vector<SyncSession::Folders>& folders = written.fetched;
  if (!job_.sync.empty()) folders.push_back({home_, remote});
  for (const fs::path& output : outputs_.contains(host) ? outputs_.at(host) : std::set<fs::path>()) {
    const fs::path home = output == "." ? home_ : (home_ / output).lexically_normal();
    const auto covers = [&](const SyncSession::Folders& other) {
      return (!other.is_copy || output.is_relative()) && is_within(home, other.home) &&
             is_within(fs::weakly_canonical(home), fs::weakly_canonical(other.home));
    };
    if (std::ranges::any_of(folders, covers)) continue;
    const bool is_named = (is_within(home, home_) && !is_hidden(home.lexically_relative(home_))) ||
                          (!out.empty() && is_within(home, home_ / out));
    (is_named ? folders : written.outside).push_back({home, (remote / output).lexically_normal(), false});
  }
  return written;
}

// Whether a later chief has written in every folder in which this host's did.
bool Sync::was_outdone(const std::string& host) const {
  if (host == last_chief_ || !outputs_.contains(last_chief_)) return false;
  return !outputs_.contains(host) || std::ranges::includes(outputs_.at(last_chief_), outputs_.at(host));
}

bool Sync::fetch_from(const std::string& host) {
  using Chief = SyncSession::Chief;
  const auto [fetched, outside] = folders_on(host);
  if (fetched.empty() && outside.empty()) return true;
  const bool was_chief = chiefs_.contains(host);
  const Chief chief = !was_chief ? Chief::never : chiefs_.size() == 1 ? Chief::alone : Chief::among_others;
  try {
    if (is_interrupted_) fail("interrupted");
    const net::Fd lock = lock_home();
    const std::unique_ptr<SyncSession> session = connect(host);
    bool is_whole = true;
    for (const SyncSession::Folders& folders : fetched)
      is_whole = session->fetch(folders, chief, job_start_) && is_whole;
    for (const SyncSession::Folders& folders : outside) {
      if (session->shares_disk(folders)) continue;
      log("the job has saved in ", host, ":", folders.remote,
          ", which is not fetched; save within the folder that you launch from, or within the one that --out names");
      is_whole = is_whole && was_outdone(host);
    }
    session->wait();
    return is_whole;
  } catch (const std::exception& error) {
    is_interrupted_ = is_interrupted_ || dynamic_cast<const SyncInterrupted*>(&error) != nullptr;
    std::vector<std::string> places;
    for (const auto* some : {&fetched, &outside}) {
      for (const SyncSession::Folders& folders : *some) places.push_back(cat(host, ":", folders.remote));
    }
    const bool matters = was_chief && !was_outdone(host);
    log("cannot fetch from ", host, ": ", error.what(), "; ",
        matters ? "the chief's work" : "whatever the job wrote there", " is in ", join(places),
        job_.sync.empty() ? "" : "; the next --sync to that host fetches it");
    return !matters;
  }
}

bool Sync::fetch() {
  std::ranges::stable_partition(hosts_, [&](const std::string& host) { return chiefs_.contains(host); });
  bool is_whole = outside_chiefs_.empty();
  for (const std::string& host : hosts_) is_whole = fetch_from(host) && is_whole;
  for (const std::string& host : outside_chiefs_)
    log("a worker that was added by hand became the chief, so the job's checkpoints and record are in its folder on ",
        host);
  return is_whole;
}

}  // namespace covey::cluster
