#pragma once

#include <atomic>
#include <condition_variable>
#include <thread>

#include "group/job_keys.h"
#include "group/roster.h"

namespace covey {

/// This process's record in the store. A thread renews its lease, and watches for what would call for a new generation.
class MemberLease {
 public:
  struct View {
    Roster roster;
    std::vector<Candidate> live;
    std::vector<std::string> servers;
    store::Value stored_roster;
  };

  explicit MemberLease(const GroupOptions& options);
  MemberLease(const MemberLease&) = delete;
  MemberLease& operator=(const MemberLease&) = delete;
  ~MemberLease() { withdraw(); }

  [[nodiscard]] Candidate own();
  /// Edits this process's record. If the store is down, the thread writes the change later.
  void change(const std::function<void(Candidate&)>& edit);
  void withdraw();
  View look();

  /// Makes the thread watch for reasons to end `generation`. A negative number stops the watch.
  void watch(std::int64_t generation);
  [[nodiscard]] bool change_is_due() const { return due_for_ >= 0 && due_for_ == watched_; }
  [[nodiscard]] bool lease_holds() const;

  [[nodiscard]] store::Store& store() const { return *store_; }
  [[nodiscard]] const JobKeys& keys() const { return keys_; }

 private:
  void run();
  void renew();
  void look_out();

  double timeout_;
  net::Secret secret_;
  JobKeys keys_;
  std::shared_ptr<store::Store> store_;
  std::vector<net::Socket> listeners_;
  std::mutex writing_;  // Keeps an older record from overtaking a newer one.
  std::mutex mutex_;
  std::condition_variable withdrawn_;
  Candidate own_;
  bool withdraws_ = false;
  std::atomic<Clock::time_point> renewed_ = Clock::now();
  std::atomic<std::int64_t> watched_ = -1;
  std::atomic<std::int64_t> due_for_ = -1;
  std::map<std::string, Deadline> next_server_probes_;
  int pid_ = getpid();
  std::thread thread_;
};

}  // namespace covey
