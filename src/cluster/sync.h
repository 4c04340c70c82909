#pragma once

#include <set>

#include "cluster/launch.h"
#include "cluster/process.h"
#include "cluster/sync_session.h"

namespace covey::cluster {

/// Where a job's ranks run on `host`, which is empty for this one. A relative path is from that host's home folder.
std::filesystem::path working_folder(const Launch& job, const std::string& host);

struct SyncInterrupted : SyncBroken {
  explicit SyncInterrupted(int number) : SyncBroken("interrupted"), signal(number) {}
  int signal;
};

/// Copies a job's folder to its hosts, and copies the results back.
class Sync {
 public:
  /// `job` and `signals` must outlive it. A signal other than SIGPIPE cuts a transfer short.
  Sync(const Launch& job, std::vector<std::string> hosts, double timeout, const Signals& signals);

  /// Sends the folder, for --sync. It first fetches what an earlier launcher could not, and throws if that fails.
  void send();

  /// Throws SyncInterrupted if a signal has come.
  void check_signals() const;

  /// An empty `host` is this one.
  void note_chief(const std::string& host) { chiefs_.insert(last_chief_ = host); }
  /// Notes that the chief ran on `host` as a worker that the launcher did not start.
  void note_outside_chief(const std::string& host) { outside_chiefs_.insert(host); }
  /// Notes a folder that the job wrote on `host`, in the form of News::wrote.
  void note_output(const std::string& host, std::string_view folder);

  /// Fetches the results once the job has ended. If any stay on a host, it logs where and returns false.
  bool fetch();

 private:
  [[nodiscard]] std::unique_ptr<SyncSession> connect(const std::string& host) const;
  /// The folders in which the job has written on one host.
  struct Written {
    std::vector<SyncSession::Folders> fetched;
    std::vector<SyncSession::Folders> outside;  // These lie outside all folders that the user named.
  };

  [[nodiscard]] Written folders_on(const std::string& host) const;
  [[nodiscard]] bool was_outdone(const std::string& host) const;
  bool fetch_from(const std::string& host);
  [[nodiscard]] net::Fd lock_home() const;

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
