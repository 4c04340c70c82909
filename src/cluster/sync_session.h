#pragma once

#include "cluster/sync_channel.h"

namespace covey::cluster {

/// One connection to a host, over which folders are sent and fetched.
class SyncSession {
 public:
  /// A folder here, and its counterpart there.
  struct Folders {
    std::filesystem::path home;
    std::string remote;
    bool is_copy = true;  ///< If not, the two were never synced, and only what is younger than the job is fetched.
  };

  /// Whether a host has had the job's chief.
  enum class Chief : std::uint8_t { never, among_others, alone };

  SyncSession(const std::string& host, double timeout, std::function<void()> interrupt);
  SyncSession(const SyncSession&) = delete;
  SyncSession& operator=(const SyncSession&) = delete;
  ~SyncSession();

  /// Fetches what was written on the host. Where both sides wrote a file, the host's replaces ours only if it is newer
  /// and the host has had the `chief`. If results of the job that began at `job_start` stay behind, it logs why and
  /// returns false.
  bool fetch(const Folders& folders, Chief chief, std::int64_t job_start);
  /// Makes the remote copy match `items`, a scan of the local folder. Results that were never fetched are kept.
  void send(const Folders& folders, const std::map<std::string, Item>& items);
  /// Whether both paths lead to the same folder, as on a shared file system.
  bool shares_disk(const Folders& folders);
  /// Returns once the host has done all that it was asked to.
  void wait();

 private:
  struct Listed {
    Item item;  // With its time by this host's clock.
    Standing standing = Standing::changed;
    std::string home_stamp;
  };
  enum class Fate : std::uint8_t { same, take, merge, superseded, keep };

  void ask(SyncRequest request, const std::string& path = "", const std::string& more = "");
  void open(const Folders& folders);
  std::map<std::string, Listed> list();
  bool exists(const std::string& path);
  Fate judge(const Folders& folders, const Listed& listed, const std::optional<Item>& ours, Chief chief,
             std::int64_t job_start);
  Item take(const Folders& folders, const std::string& path, bool merges);
  bool fetch_item(const Folders& folders, const Listed& listed, Chief chief, std::int64_t job_start);

  std::string host_;
  pid_t pid_ = 0;
  std::unique_ptr<SyncChannel> channel_;
  bool is_greeted_ = false;
  std::int64_t clock_offset_ = 0;  // This host's time minus the remote host's.
  std::vector<std::string> kept_;
  int taken_ = 0;
};

}  // namespace covey::cluster
