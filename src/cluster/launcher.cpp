#include "cluster/launcher.h"

#include <fcntl.h>

#include <csignal>
#include <cstring>
#include <deque>

#include "base/digest.h"
#include "base/log.h"
#include "base/termination.h"
#include "cluster/console.h"
#include "cluster/crew.h"
#include "cluster/local_store.h"
#include "cluster/mpirun.h"
#include "cluster/process.h"
#include "cluster/restarts.h"
#include "group/discovery.h"
#include "net/mesh.h"

namespace covey::cluster {
namespace {

constexpr int kSignalled = 128;
constexpr int kLost = 255;  // As ssh reports a lost connection.
constexpr std::size_t kLastLines = 20;
// After a failure, the others get this long to end by themselves and say why. The rank at fault can be the slower one.
constexpr double kAfterFailure = 1;
constexpr double kAfterVictim = 3;
constexpr double kAfterSignal = 3;

// Or a server.
struct Worker {
  std::string port;  // Of a server.
  pid_t pid = 0;
  net::Fd orders;
  LineReader news;
  LineReader complaints;  // Of ssh.
  Clock::time_point heard;
  std::deque<std::string> last_errors;
  std::optional<int> status;
  int failures = 0;
  Clock::time_point started;
  std::optional<Deadline> restart_at;

  [[nodiscard]] bool running() const { return news.fd() >= 0; }
  [[nodiscard]] bool is_to_come() const { return running() || restart_at.has_value(); }
};

struct Failure {
  int rank = 0;
  int status = 0;
  bool victim = false;
  std::deque<std::string> last_errors;
};

class Launcher {
 public:
  Launcher(const Launch& job, const GroupOptions& settings, const std::string& key)
      : job_(job),
        console_(job.prefixed),
        timeout_(settings.timeout),
        start_timeout_(settings.start_timeout),
        crew_(job, key, timeout_),
        size_(crew_.ranks()),
        workers_(crew_.members()) {
    if (job.min_workers > 0) {
      // Only one who knows the key can add workers by hand.
      crew_.store_port = store_.emplace(settings, key, settings.key.empty() && crew_.is_all_here()).port();
      may_invite_ = !settings.key.empty();
    }
    crew_.sync_folders();
  }

  int run() {
    const Signals signals{SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    for (int server = size_; server < std::ssize(workers_); ++server) start(server);
    if (servers().empty()) start_ranks();
    while (std::ranges::any_of(workers_, &Worker::is_to_come)) {
      std::vector entries = {pollfd{.fd = signals.fd(), .events = POLLIN}};
      for (const Worker& worker : workers_) {
        entries.push_back({.fd = worker.news.fd(), .events = POLLIN});
        entries.push_back({.fd = worker.complaints.fd(), .events = POLLIN});
      }
      net::poll_for(entries, 0.05);
      while (const auto number = signals.next()) on_signal(*number);
      for (int rank = 0; rank < std::ssize(workers_); ++rank) listen_to(rank);
      if (store_ && !ending_) keep_elastic_job_going(*store_);
      give_orders();
    }
    console_.clear_progress();
    return conclude();
  }

 private:
  [[nodiscard]] std::span<const Worker> ranks() const { return std::span(workers_).first(size_); }
  [[nodiscard]] std::span<const Worker> servers() const { return std::span(workers_).subspan(size_); }

  void start(int rank) {
    Worker& worker = workers_[rank];
    const std::string assignment = crew_.assignment_for(rank, worker.pid != 0).to_line();
    Pipe orders;
    Pipe news;
    Pipe complaints;
    worker.pid = spawn({.arguments = covey_on(crew_.host_of(rank), "shepherd", timeout_),
                        .input = orders.read.get(),
                        .output = news.write.get(),
                        .errors = complaints.write.get(),
                        .detached = true});
    orders.read.close();
    write_all(orders.write.get(), assignment);
    fcntl(orders.write.get(), F_SETFL, O_NONBLOCK);
    worker.orders = std::move(orders.write);
    worker.news = LineReader(std::move(news.read));
    worker.complaints = LineReader(std::move(complaints.read));
    worker.heard = worker.started = Clock::now();
    worker.status.reset();
  }

  void list_servers() {
    crew_.servers.clear();
    for (int server = size_; server < crew_.members(); ++server) {
      const int port = parse_number<int>(workers_[server].port).value_or(0);
      crew_.servers.push_back(net::Endpoint{crew_.address_of(server), port}.text());
    }
    if (store_ && !crew_.servers.empty()) store_->offer_servers(crew_.servers);
  }

  void start_ranks() {
    list_servers();
    start(0);
    if (job_.port != 0) start_the_rest(std::to_string(job_.port));
  }

  void start_the_rest(const std::string& port) {
    crew_.rendezvous_port = port;
    for (int rank = 1; rank < size_ && !ending_; ++rank) start(rank);
  }

  void on_port(int rank, const std::string& port) {
    if (rank == 0 && workers_[size_ - 1].pid == 0) start_the_rest(port);
    if (rank < size_) return;
    workers_[rank].port = port;
    if (workers_[0].pid != 0) return list_servers();
    if (!ending_ && std::ranges::count(servers(), "", &Worker::port) == 0) start_ranks();
  }

  void listen_to(int rank) {
    Worker& worker = workers_[rank];
    if (!worker.running()) return;
    for (const std::string& line : worker.news.read()) on_line(rank, line);
    for (const std::string& line : worker.complaints.read()) on_errors(rank, line);
    const bool silent = !crew_.host_of(rank).empty() && seconds_since(worker.heard) > 2 * timeout_;
    if (silent || (killed_at_ && seconds_since(*killed_at_) > timeout_)) {
      on_errors(rank, "covey: its host does not answer");
      kill(worker.pid, SIGKILL);
      worker.news = {};
    }
    if (worker.running()) return;
    const int status = wait_for_exit(worker.pid);
    for (const std::string& line : worker.complaints.read()) on_errors(rank, line);
    worker.complaints = {};
    if (!worker.status) on_exit(rank, status == 0 ? kLost : status, false);
  }

  void on_line(int rank, std::string_view marked) {
    workers_[rank].heard = Clock::now();
    const auto [news, line] = read_news(marked);
    if (news == News::output) console_.show(STDOUT_FILENO, crew_.label_of(rank), line);
    if (news == News::errors) on_errors(rank, line);
    if (news == News::port) on_port(rank, std::string(trim(line)));
    if (news == News::exited || news == News::victim)
      on_exit(rank, parse_number<int>(line).value_or(kLost), news == News::victim);
  }

  void on_errors(int rank, std::string_view line) {
    console_.show(STDERR_FILENO, crew_.label_of(rank), line);
    if (line.ends_with('\r')) return;
    auto& lines = workers_[rank].last_errors;
    lines.emplace_back(line);
    if (lines.size() > kLastLines) lines.pop_front();
  }

  void on_exit(int rank, int status, bool victim) {
    workers_[rank].status = status;
    if (status == 0 || ending_) return;
    const Failure failure{rank, status, victim, workers_[rank].last_errors};
    if (const auto roster = store_ ? store_->roster() : std::nullopt) return on_elastic_failure(failure, *roster);
    if (!failed_ || (failed_->victim && !victim)) failed_ = failure;
    const auto left = std::ranges::count_if(ranks(), [](const Worker& other) { return other.status.value_or(0) == 0; });
    if (rank > 0 && rank < size_ && job_.min_workers > 0 && left >= job_.min_workers && !victim) {
      return log(crew_.name_of(rank), " failed with status ", status, "; ", left, " workers are left");
    }
    const double wait = victim ? kAfterVictim : kAfterFailure;
    terminate_at_ = terminate_at_ ? terminate_at_->within(wait) : Deadline(wait);
  }

  static bool is_member(int rank, const Roster& roster) {
    return std::ranges::count(roster.members, cat(rank), &Member::task) > 0;
  }

  void on_elastic_failure(const Failure& failure, const Roster& roster) {
    const int rank = failure.rank;
    Worker& worker = workers_[rank];
    if (roster.over && !is_member(rank, roster)) return;
    if (!failed_ || roster.over || !failure.victim) failed_ = failure;
    if (roster.over) terminate_at_ = Deadline(job_.grace);
    worker.failures = seconds_since(worker.started) > kSteadySeconds ? 1 : worker.failures + 1;
    if (!roster.over && worker.failures <= job_.restarts) worker.restart_at = Deadline(back_off(worker.failures));
    log(crew_.name_of(rank), " failed with status ", worker.status.value_or(kLost),
        worker.restart_at ? "; it starts again" : "");
  }

  void keep_elastic_job_going(LocalStore& store) {
    const std::optional<Roster> roster = store.roster();
    if (!roster) return;
    if (std::exchange(may_invite_, false))
      log("more workers can join with COVEY_JOINS=1 COVEY_STORE=", net::host_name(), ":", store.port());
    for (int rank = 0; rank < std::ssize(workers_); ++rank) {
      Worker& worker = workers_[rank];
      if (roster->over) worker.restart_at.reset();
      if (roster->over && rank < size_ && worker.running() && !is_member(rank, *roster))
        write_all(worker.orders.get(), cat(static_cast<char>(Order::kill), "\n"));
      if (worker.restart_at && worker.restart_at->passed() && !worker.running()) {
        worker.restart_at.reset();
        worker.last_errors.clear();
        start(rank);
      }
    }
    const auto coming = std::ranges::count_if(ranks(), &Worker::is_to_come);
    if (roster->over || coming >= job_.min_workers || std::cmp_greater_equal(store.living_workers(), job_.min_workers))
      too_few_until_ = Deadline(start_timeout_);
    const bool has_finished = roster->over || std::ranges::count(ranks(), 0, &Worker::status) > 0;
    if ((too_few_until_.passed() || (coming == 0 && !has_finished)) && !terminate_at_) terminate_at_ = Deadline(0);
  }

  void on_signal(int number) {
    if (number == SIGPIPE) return;
    const bool again = signal_ != 0;
    if (!again) signal_ = number;
    end(number == SIGINT ? Order::interrupt : Order::terminate, again              ? 0
                                                                : number == SIGINT ? kAfterSignal
                                                                                   : job_.grace);
  }

  void end(Order order, double grace) {
    ending_ = true;
    for (Worker& worker : workers_) worker.restart_at.reset();
    tell_all(order);
    kill_at_ = kill_at_ ? kill_at_->within(grace) : Deadline(grace);
  }

  void give_orders() {
    const bool ranks_have_ended = workers_[0].pid != 0 && std::ranges::none_of(ranks(), &Worker::is_to_come);
    if (!ending_ && ranks_have_ended) end(Order::kill, 0);  // Servers keep nothing that is wanted now.
    if (!ending_ && terminate_at_ && terminate_at_->passed()) end(Order::terminate, std::min(job_.grace, kAfterSignal));
    if (kill_at_ && kill_at_->passed() && !killed_at_) {
      tell_all(Order::kill);
      killed_at_ = Clock::now();
    }
    if (next_beat_.passed()) {
      tell_all(Order::alive);
      next_beat_ = Deadline(std::min(1.0, timeout_ / 10));
    }
  }

  void tell_all(Order order) const {
    for (const Worker& worker : workers_) {
      if (worker.running()) write_all(worker.orders.get(), cat(static_cast<char>(order), "\n"));
    }
  }

  int conclude() {
    if (!failed_ || !terminate_at_) return signal_ == 0 ? 0 : kSignalled + signal_;
    const auto& [rank, status, victim, last_errors] = *failed_;
    const bool signalled = status > kSignalled && status < kSignalled + NSIG && status != kTerminatedStatus;
    log(crew_.name_of(rank), " failed first, with status ", status,
        signalled ? cat(" (", strsignal(status - kSignalled), ")") : "",
        last_errors.empty() ? "" : "; its last words:");
    for (const std::string& line : last_errors) console_.show(STDERR_FILENO, crew_.label_of(rank), line);
    return status;
  }

  const Launch& job_;
  Console console_;
  double timeout_;
  double start_timeout_;
  Crew crew_;
  int size_;
  std::vector<Worker> workers_;  // The ranks, and then the servers.
  std::optional<LocalStore> store_;
  bool may_invite_ = false;
  Deadline too_few_until_{0};
  std::optional<Failure> failed_;
  int signal_ = 0;
  bool ending_ = false;
  std::optional<Deadline> terminate_at_;
  std::optional<Deadline> kill_at_;
  std::optional<Clock::time_point> killed_at_;
  Deadline next_beat_{0};
};

}  // namespace

int launch(const Launch& job) {
  const auto variable = [&](const std::string& name) {
    return job.variables.contains(name) && !job.variables.at(name).empty() ? job.variables.at(name)
                                                                           : get_variable(name);
  };
  if (lower(variable("COVEY_TRANSPORT").value_or("")) == "mpi") become(under_mpirun(job));
  const GroupOptions settings = discover_settings(variable);
  return Launcher(job, settings, settings.key.empty() ? to_hex(random_bytes(32)) : settings.key).run();
}

}  // namespace covey::cluster
