#pragma once

#include <set>

#include "cluster/launcher.h"
#include "cluster/process.h"
#include "cluster/sync_session.h"

namespace covey::cluster {

/// Where a job's ranks run on `host`, which is empty for this one. A relative path is from that host's home folder.
std::filesystem::path working_folder(const Launch& job, const std::string& host);

struct SyncInterrupted : SyncBroken {
  explicit SyncInterrupted(int number) : SyncBroken("interrupted"), signal(number) {}
  int signal;
};

/// Takes a job's folder to its hosts, and its work back.
class Sync {
 public:
  /// `job` and `signals` must outlive it. A signal other than SIGPIPE cuts a transfer short.
  Sync(const Launch& job, std::vector<std::string> hosts, double timeout, const Signals& signals);

  /// With --sync. It first fetches whatever an earlier launcher could not, and throws if that fails.
  void send();

  /// An empty `host` is this one.
  void note_chief(const std::string& host) { chiefs_.insert(last_chief_ = host); }
  /// A worker that the launcher did not start.
  void note_outside_chief(const std::string& host) { outside_chiefs_.insert(host); }
  /// As News::wrote gives it.
  void note_output(const std::string& host, std::string_view folder);

  /// Once the job has ended. Returns false, having said where its work is, unless all of that is here now.
  bool fetch();

 private:
  [[nodiscard]] std::unique_ptr<SyncSession> connect(const std::string& host) const;
  /// Those in which the job has written there.
  struct Written {
    std::vector<SyncSession::Folders> fetched;
    std::vector<SyncSession::Folders> outside;  // Of all that the user has named.
  };

  [[nodiscard]] Written folders_on(const std::string& host) const;
  [[nodiscard]] bool was_outdone(const std::string& host) const;
  bool fetch_from(const std::string& host);
  [[nodiscard]] net::Fd lock_home() const;
  void check_signals() const;

  const Launch& job_;
  std::vector<std::string> hosts_;
  double timeout_;
  const Signals& signals_;
  std::filesystem::path home_;
  std::int64_t job_start_ = nanoseconds_since_1970();
  bool is_interrupted_ = false;
  std::set<std::string> chiefs_;
  std::string last_chief_;
  std::set<std::string> outside_chiefs_;
  std::map<std::string, std::set<std::filesystem::path>> outputs_;  // By host.
};

}  // namespace covey::cluster
