#include "cluster/launcher.h"

#include <csignal>
#include <cstring>
#include <deque>

#include "base/digest.h"
#include "base/log.h"
#include "base/termination.h"
#include "cluster/console.h"
#include "cluster/installation.h"
#include "cluster/keyboard.h"
#include "cluster/launch_environments.h"
#include "cluster/launch_gateways.h"
#include "cluster/launch_placement.h"
#include "cluster/local_store.h"
#include "cluster/mpirun.h"
#include "cluster/shepherd_link.h"
#include "cluster/supervisor.h"
#include "cluster/sync.h"
#include "group/discovery.h"
#include "net/peer_links.h"

namespace covey::cluster {
namespace {

using Action = Verdict::Action;
using State = Supervised::State;
using Training = Situation::Training;

constexpr int kSignalled = 128;
constexpr std::size_t kLastLines = 20;
// After a failure, the others get this long to end by themselves and say why. The rank at fault can be the slower one.
constexpr double kAfterFailure = 1;
constexpr double kAfterVictim = 3;
constexpr double kAfterSignal = 3;
constexpr double kLeftOutSeconds = 3;  // A replacement gets this long to exit if training ended without it.
// By default sshd begins to drop connections once ten have not logged in yet, and other users' count too.
constexpr int kLoginsAtOnce = 5;
constexpr int kMaxTurnedAway = 8;

// One rank or server of the launch. It is `active` from the job's start on, even while it waits for its turn.
struct LaunchedRank : Supervised {
  explicit LaunchedRank(Supervised task = {}) : Supervised(std::move(task)) {}

  std::optional<ShepherdLink> link;
  std::optional<Deadline> start_at;
  bool joins = false;
  int turned_away = 0;
  std::string port;  // Only a server has one.
  std::deque<std::string> last_errors;
  Clock::time_point started = Clock::now();

  [[nodiscard]] bool has_link() const { return link.has_value(); }
};

struct Failure {
  int rank = 0;
  int status = 0;
  std::deque<std::string> last_errors;
};

// Tracks the shutdown of all workers.
struct Ending {
  std::optional<Deadline> terminate_at;
  std::optional<Deadline> kill_at;  // Set once they have been told to end.
  std::optional<Clock::time_point> killed_at;
};

class Launcher {
 public:
  Launcher(const Launch& job, const GroupOptions& settings, bool user_knows_key)
      : job_(job),
        settings_(settings),
        console_(job.prefixed),
        timeout_(settings.timeout),
        start_timeout_(settings.start_timeout),
        placement_(job, settings.key, timeout_),
        size_(placement_.ranks()),
        workers_(placement_.members()),
        sync_(job, placement_.remote_hosts(), timeout_, signals_),
        gateways_(job, placement_, settings),
        may_invite_(user_knows_key) {}

  int run() {
    try {
      prepare_hosts();
    } catch (const SyncInterrupted& interruption) {
      return kSignalled + interruption.signal;
    } catch (const PreparationFailed& failure) {
      log(failure.what());
      return failure.status;
    }
    start_all(0);
    while (!(outcome_ || signal_ != 0) || std::ranges::any_of(workers_, &LaunchedRank::has_link)) {
      start_those_due();
      std::vector entries = {pollfd{.fd = signals_.fd(), .events = POLLIN}};
      for (const LaunchedRank& worker : workers_) {
        if (worker.link) std::ranges::copy(worker.link->entries(), std::back_inserter(entries));
      }
      net::poll_for(entries, 0.05);
      while (const auto number = signals_.next()) on_signal(*number);
      for (int rank = 0; rank < std::ssize(workers_); ++rank) listen_to(rank);
      if (const auto answer = keyboard_.attend()) answer_debugger(*answer);
      gateways_.attend();
      if (store_) follow_roster(*store_);
      while (!outcome_ && (signal_ == 0 || is_stopping_) && obey(supervise(situation()))) {
      }
      give_orders();
    }
    console_.clear_progress();
    gateways_.end();
    const bool work_is_here = sync_.fetch();
    if (outcome_ && outcome_->action == Action::fail) return explain(*outcome_);
    if (signal_ != 0) return kSignalled + signal_;
    return work_is_here ? 0 : 1;
  }

 private:
  [[nodiscard]] std::span<const LaunchedRank> ranks() const { return std::span(workers_).first(size_); }
  [[nodiscard]] std::span<const LaunchedRank> servers() const { return std::span(workers_).subspan(size_); }

  void prepare_hosts() {
    const auto heed_signals = [&] { sync_.check_signals(); };
    sync_.send();
    gateways_.begin();
    placement_.pythons = prepare_environments(job_, placement_, console_, [&] { heed_signals(), gateways_.attend(); });
    placement_.routing = gateways_.survey(heed_signals);
    if (job_.min_workers == 0) return;
    // Only one who knows the key can add workers by hand.
    const bool on_loopback = !may_invite_ && placement_.is_all_here();
    const std::string gateway = placement_.routing.uses_gateways ? placement_.gateway_of("") : "";
    placement_.store_port = store_.emplace(settings_, on_loopback, gateway).port();
  }

  // The servers come first, then rank 0, and the other ranks once its port is known.
  void start_all(double pause) {
    for (int rank = 0; rank < std::ssize(workers_); ++rank) renew(rank);
    started_ = Clock::now();
    ending_ = {};
    is_stopping_ = has_started_ranks_ = false;
    placement_.rendezvous_port = cat(job_.port);
    for (LaunchedRank& server : std::span(workers_).subspan(size_)) server.start_at = Deadline(pause);
    if (servers().empty()) start_ranks(pause);
  }

  LaunchedRank& renew(int rank) {
    LaunchedRank& worker = workers_[rank];
    worker = LaunchedRank({.title = placement_.name_of(rank),
                           .role = rank < size_ ? Role::worker : Role::server,
                           .index = rank < size_ ? rank : rank - size_,
                           .losses = worker.lost ? worker.losses + 1 : 0});
    return worker;
  }

  void start_ranks(double pause) {
    has_started_ranks_ = true;
    list_servers();
    for (LaunchedRank& worker : std::span(workers_).first(job_.port == 0 ? 1 : size_))
      worker.start_at = Deadline(pause);
  }

  void list_servers() {
    placement_.servers.clear();
    for (int server = size_; server < placement_.members(); ++server) {
      if (const auto port = parse_number<int>(workers_[server].port))
        placement_.servers.push_back(net::Endpoint{placement_.address_of(server), *port}.text());
    }
    if (store_ && !placement_.servers.empty()) store_->offer_servers(placement_.servers);
  }

  void on_port(int rank, const std::string& port) {
    if (rank == 0) {
      placement_.rendezvous_port = port;
      for (LaunchedRank& worker : std::span(workers_).subspan(1, size_ - 1)) worker.start_at = Deadline(0);
      return;
    }
    workers_[rank].port = port;
    if (has_started_ranks_) return list_servers();
    if (std::ranges::count(servers(), "", &LaunchedRank::port) == 0) start_ranks(0);
  }

  void start_those_due() {
    if (ending_.terminate_at || ending_.kill_at) return;
    std::map<std::string, int> logins;
    for (int rank = 0; rank < std::ssize(workers_); ++rank) {
      if (const auto& link = workers_[rank].link; link && !link->has_answered()) ++logins[placement_.host_of(rank)];
    }
    for (int rank = 0; rank < std::ssize(workers_); ++rank) {
      LaunchedRank& worker = workers_[rank];
      const std::string& host = placement_.host_of(rank);
      if (!worker.start_at || !worker.start_at->passed() || (!host.empty() && ++logins[host] > kLoginsAtOnce)) continue;
      worker.start_at.reset();
      worker.state = State::active;
      worker.started = Clock::now();
      worker.link.emplace(host, placement_.assignment_for(rank, worker.joins));
    }
  }

  void listen_to(int rank) {
    LaunchedRank& worker = workers_[rank];
    if (!worker.link) return;
    const std::string& host = placement_.host_of(rank);
    const auto listener = [&](News news, std::string_view line) { on_news(rank, news, line); };
    std::optional<ShepherdLink::End> end = worker.link->listen(listener);
    const bool has_answered = worker.link->has_answered();
    if (has_answered) {
      reached_.insert(host);
      worker.losses = 0;
      if (rank == 0 && !worker.joins) sync_.note_chief(host);
    }
    const bool silent = !host.empty() && worker.link->seconds_silent() > 2 * timeout_;
    if (!end && (silent || (ending_.killed_at && seconds_since(*ending_.killed_at) > timeout_)))
      end = worker.link->abandon(listener);
    if (!end) return;
    const std::vector<std::string> refusal = worker.link->refusal();
    worker.link.reset();
    keyboard_.forget(rank);
    if (end->turned_away && !worker.halted && ++worker.turned_away <= kMaxTurnedAway) {
      worker.start_at = Deadline(0.1 * worker.turned_away * (1 + rank % 4));  // This staggers the retries.
      return;
    }
    for (const std::string& line : refusal) on_errors(rank, line, worker.losses == 0);
    on_end(rank, *end);
  }

  void on_news(int rank, News news, std::string_view line) {
    if (news == News::output && !keyboard_.takes(rank, placement_.label_of(rank), line))
      console_.show(STDOUT_FILENO, placement_.label_of(rank), line);
    if (news == News::errors) on_errors(rank, line, true);
    if (news == News::port) on_port(rank, std::string(trim(line)));
    if (news == News::wrote) sync_.note_output(placement_.host_of(rank), line.substr(0, line.find('\n')));
  }

  void answer_debugger(const Keyboard::Answer& answer) {
    if (const auto& link = workers_[answer.rank].link) link->order(Order::input, answer.line);
  }

  void on_errors(int rank, std::string_view line, bool is_new) {
    if (is_new) console_.show(STDERR_FILENO, placement_.label_of(rank), line);
    if (line.ends_with('\r')) return;
    auto& lines = workers_[rank].last_errors;
    lines.emplace_back(line);
    if (lines.size() > kLastLines) lines.pop_front();
  }

  void on_end(int rank, const ShepherdLink::End& end) {
    LaunchedRank& worker = workers_[rank];
    worker.state = end.status == 0 ? State::finished : State::failed;
    worker.status = end.status;
    if (end.status == 0) return;
    worker.victim = end.victim;
    worker.hopeless = end.hopeless;
    // The traceback has been shown already, and its last line is the cause.
    while (end.hopeless && worker.last_errors.size() > 1) worker.last_errors.pop_front();
    // A host that never answered may be a typo, and so does not count as lost.
    worker.lost = end.lost && reached_.contains(placement_.host_of(rank));
    worker.seconds = seconds_since(worker.started);
    worker.order = ++failures_;
    if (!worker.halted && (!last_failure_ || !end.victim)) last_failure_ = {rank, end.status, worker.last_errors};
    if (is_stopping_) terminate_within(end.victim ? kAfterVictim : kAfterFailure);
    // Its replacement will have the same name in the roster, but another id.
    const std::optional<Roster> roster = store_ ? store_->roster() : std::nullopt;
    if (!roster) return;
    worker.member = is_member(rank, *roster);
    for (const Member& member : roster->members) {
      if (member.task == cat(rank)) failed_members_.insert(member.id);
    }
  }

  [[nodiscard]] bool is_member(int rank, const Roster& roster) const {
    return std::ranges::any_of(roster.members, [&](const Member& member) {
      return member.task == cat(rank) && !failed_members_.contains(member.id);
    });
  }

  void follow_roster(const LocalStore& store) {
    roster_ = store.roster();
    if (!lacks_workers(store)) patience_ = Deadline(start_timeout_);
    if (!roster_ || roster_->members.empty()) return;
    if (std::exchange(may_invite_, false))
      log("more workers can join with COVEY_JOINS=1 COVEY_STORE=", net::host_name(), ":", store.port());
    const auto chief = parse_number<int>(roster_->members[0].task);
    chief && *chief >= 0 && *chief < size_ ? sync_.note_chief(placement_.host_of(*chief))
                                           : sync_.note_outside_chief(roster_->members[0].host);
    if (!roster_->over) left_out_until_ = Deadline(kLeftOutSeconds);
    for (int rank = 0; rank < size_ && roster_->over; ++rank) {
      LaunchedRank& worker = workers_[rank];
      if (!worker.link && worker.start_at) cancel(worker);
      if (worker.link && left_out_until_.passed() && !is_member(rank, *roster_) && !std::exchange(worker.halted, true))
        worker.link->order(Order::kill);
    }
  }

  [[nodiscard]] bool lacks_workers(const LocalStore& store) const {
    const auto is_cut_off = [](const LaunchedRank& worker) { return worker.lost || worker.losses > 0; };
    if (!roster_)
      return std::ranges::any_of(workers_, [&](const LaunchedRank& one) { return is_cut_off(one) && !one.settled; });
    const auto coming = std::ranges::count_if(ranks(), [&](const LaunchedRank& worker) {
      return worker.state != State::finished && !worker.settled && !is_cut_off(worker);
    });
    if (roster_->over || coming >= job_.min_workers) return false;
    const std::vector<Candidate> living = store.living_workers();
    // Once some ranks have finished, the others may only be slower to exit.
    const bool anyone_waits = std::ranges::count(ranks(), State::finished, &LaunchedRank::state) == 0 ||
                              std::ranges::any_of(living, [](const Candidate& one) { return one.leaves >= 0; });
    return std::ssize(living) < job_.min_workers && anyone_waits;
  }

  [[nodiscard]] Situation situation() const {
    const bool may_restart = store_ && signal_ == 0 && !placement_.routing.is_broken;
    Situation situation{.tasks = {workers_.begin(), workers_.end()},
                        .training = store_ && store_->is_federated() ? Training::federated : Training::rigid,
                        .min_workers = job_.min_workers,
                        .max_restarts = may_restart ? job_.restarts : 0,
                        .restarts = restarts_,
                        .seconds = seconds_since(started_),
                        .is_stopping = is_stopping_,
                        .others_may_join = true,
                        .may_wait = may_restart && !patience_.passed()};
    if (!roster_) return situation;
    situation.training = roster_->over ? Training::over : Training::elastic;
    situation.chief_is_gone = !roster_->members.empty() && failed_members_.contains(roster_->members[0].id);
    return situation;
  }

  // Carries out the verdict, and returns false if there was nothing to do.
  bool obey(const Verdict& verdict) {
    const bool goes_on = verdict.action != Action::stop_all && verdict.action != Action::fail;
    if (goes_on && !verdict.reason.empty()) log(verdict.reason);
    switch (verdict.action) {
      case Action::none: return false;
      case Action::carry_on: workers_[verdict.task].settled = true; break;
      case Action::replace: {
        LaunchedRank& worker = renew(verdict.task);
        worker.state = State::waiting;
        worker.joins = true;
        worker.failures = verdict.failures;
        worker.start_at = Deadline(verdict.pause);
        break;
      }
      case Action::stop_all:
        is_stopping_ = true;
        restarts_ = verdict.failures;
        terminate_within(workers_[verdict.task].victim ? kAfterVictim : kAfterFailure);
        break;
      case Action::restart_all:
        restarts_ = verdict.failures;
        if (store_) store_->forget_workers();
        roster_.reset();
        start_all(verdict.pause);
        break;
      case Action::finish: outcome_ = verdict; break;
      case Action::fail:
        outcome_ = verdict;
        if (verdict.task >= 0) last_failure_ = {verdict.task, verdict.status, workers_[verdict.task].last_errors};
        terminate_within(roster_ && roster_->over ? job_.grace : 0);  // The chief may still be saving.
        break;
    }
    return true;
  }

  void terminate_within(double seconds) {
    ending_.terminate_at = ending_.terminate_at ? ending_.terminate_at->within(seconds) : Deadline(seconds);
  }

  void on_signal(int number) {
    if (number == SIGPIPE) return;
    const bool again = signal_ != 0;
    if (!again) signal_ = number;
    const double grace = number == SIGINT ? kAfterSignal : job_.grace;
    end_all(number == SIGINT ? Order::interrupt : Order::terminate, again ? 0 : grace);
  }

  static void cancel(LaunchedRank& worker) {
    worker.start_at.reset();
    worker.state = State::failed;
    worker.status = kTerminatedStatus;
    worker.halted = worker.settled = true;
  }

  void end_all(Order order, double grace) {
    for (LaunchedRank& worker : workers_) {
      if (worker.link) worker.halted = true;
      if (!worker.link && (worker.state == State::active || worker.state == State::waiting)) cancel(worker);
    }
    tell_all(order);
    ending_.kill_at = ending_.kill_at ? ending_.kill_at->within(grace) : Deadline(grace);
  }

  void give_orders() {
    // Servers keep nothing that is wanted once the ranks have ended.
    if (!ending_.kill_at && (outcome_ || is_stopping_) && std::ranges::none_of(ranks(), &LaunchedRank::has_link))
      end_all(Order::kill, 0);
    if (!ending_.kill_at && ending_.terminate_at && ending_.terminate_at->passed())
      end_all(Order::terminate, std::min(job_.grace, kAfterSignal));
    if (ending_.kill_at && ending_.kill_at->passed() && !ending_.killed_at) {
      tell_all(Order::kill);
      ending_.killed_at = Clock::now();
    }
    if (next_beat_.passed()) {
      tell_all(Order::alive);
      next_beat_ = Deadline(std::min(1.0, timeout_ / 10));
    }
  }

  void tell_all(Order order) const {
    for (const LaunchedRank& worker : workers_) {
      if (worker.link) worker.link->order(order);
    }
  }

  // Returns the job's status.
  int explain(const Verdict& verdict) {
    if (!is_stopping_) log(verdict.reason);
    if (!last_failure_) return verdict.status;
    const auto& [rank, status, last_errors] = *last_failure_;
    const bool signalled = status > kSignalled && status < kSignalled + NSIG && status != kTerminatedStatus;
    log(placement_.name_of(rank), " failed", is_stopping_ ? " first" : "", ", with status ", status,
        signalled ? cat(" (", strsignal(status - kSignalled), ")") : "",
        last_errors.empty() ? "" : "; its last output:");
    for (const std::string& line : last_errors) console_.show(STDERR_FILENO, placement_.label_of(rank), line);
    return status;
  }

  const Signals signals_{SIGINT, SIGTERM, SIGHUP, SIGPIPE};
  const Launch& job_;
  GroupOptions settings_;
  Console console_;
  Keyboard keyboard_;
  double timeout_;
  double start_timeout_;
  LaunchPlacement placement_;
  int size_;
  std::vector<LaunchedRank> workers_;  // The ranks, and then the servers.
  Sync sync_;
  LaunchGateways gateways_;
  std::optional<LocalStore> store_;
  std::optional<Roster> roster_;
  std::set<std::string> failed_members_;  // These are the members' ids.
  std::set<std::string> reached_;         // These hosts have answered.
  bool may_invite_;
  bool has_started_ranks_ = false;
  bool is_stopping_ = false;
  int restarts_ = 0;
  int failures_ = 0;
  int signal_ = 0;
  Clock::time_point started_;
  Deadline patience_{0};
  Deadline left_out_until_{0};
  Deadline next_beat_{0};
  Ending ending_;
  std::optional<Failure> last_failure_;
  std::optional<Verdict> outcome_;
};

}  // namespace

int launch(const Launch& job) {
  const auto variable = [&](const std::string& name) {
    return job.variables.contains(name) && !job.variables.at(name).empty() ? job.variables.at(name)
                                                                           : get_variable(name);
  };
  if (lower(variable("COVEY_TRANSPORT").value_or("")) == "mpi") become_mpirun(job);
  GroupOptions settings = discover_settings(variable);
  const bool user_knows_key = !settings.key.empty();
  if (!user_knows_key) settings.key = to_hex(random_bytes(32));
  std::vector<std::string> hosts;
  for (const auto* list : {&job.hosts, &job.server_hosts}) {
    for (const Placement& place : place_workers(*list, 0)) hosts.push_back(place.host);
  }
  bring_covey_to(hosts, settings.timeout);
  return Launcher(job, settings, user_knows_key).run();
}

}  // namespace covey::cluster
