#pragma once

#include <atomic>
#include <thread>

#include "cluster/job_folder.h"
#include "cluster/output.h"
#include "cluster/shepherd.h"

namespace covey::cluster {

/// One start of one task on this node. Its own thread reads the task's output, so a store that is down never holds the
/// task up.
class Runner {
 public:
  struct Report {
    Task::Phase phase = Task::Phase::placed;
    int port = 0;
    int status = 0;
    bool victim = false;
    bool hopeless = false;
  };

  /// `waker` is woken when there is a new report.
  Runner(store::Store& store, const Job& job, const Task& task, std::shared_ptr<JobFolder> folder,
         const net::Waker& waker);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  /// Starts the task, which must be in the phase `ready`. An empty command runs `covey server`.
  void start(std::vector<std::string> command, std::map<std::string, std::string> variables);
  /// SIGTERM now, and SIGKILL after `grace` seconds at the latest. With no grace, SIGKILL alone.
  void halt(double grace);
  [[nodiscard]] Report report();
  OutputWriter& output() { return output_; }

 private:
  void run(store::Store& store, const Job& job, bool runs_command);
  void unpack(store::Store& store, const Job& job);
  /// Returns false if the task's environment cannot be built.
  bool prepare(const Request& request);
  void await_start();
  int herd(const Assignment& assignment);
  void announce(const std::function<void(Report&)>& change);
  std::optional<Deadline> kill_at();

  std::shared_ptr<JobFolder> folder_;
  OutputWriter output_;
  const net::Waker& agent_;
  net::Waker waker_;
  net::PortRange ports_;
  std::mutex mutex_;
  Report report_;
  std::optional<Assignment> assignment_;
  std::optional<Deadline> kill_at_;
  std::string python_;  // The thread's own.
  std::thread thread_;
};

}  // namespace covey::cluster
