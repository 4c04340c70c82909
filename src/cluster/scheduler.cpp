#include "cluster/scheduler.h"

#include "base/digest.h"
#include "base/text.h"

namespace covey::cluster {
namespace {

using Outcome = Job::Outcome;
using Phase = Task::Phase;
using State = Job::State;

constexpr double kGraceAfterFailure = 3;
constexpr double kEvaluatorSeconds = 600;

void halt(Task& task, double grace) {
  if (task.is_active() && task.halt < 0) task.halt = grace;
}

std::string partitions_of(const Facts& facts) {
  std::string all;
  for (const auto& holder : facts.holders)
    all += cat(join(holder.addresses), holder.port, join(holder.partitions), ";");
  return cat(checksum(all));
}

class Move {
 public:
  Move(Job& job, Floor& floor, const Facts& facts) : job_(job), request_(job.request), floor_(floor), facts_(facts) {}

  void make() {
    for (Task& task : job_.tasks) {
      if (task.is_active() && floor_.node_of(task) == nullptr && (facts_.trusts_absence || has_new_life(task))) {
        task.phase = Phase::ended;
        task.lost = true;
        task.status = kLostStatus;
      }
    }
    if (job_.state == State::running) keep_running();
    if (job_.state == State::ending) wind_down();
    if (job_.state == State::waiting && facts_.now >= job_.since) start();
    if (job_.state != State::collecting || !has_all_results()) return;
    if (job_.results.size() < job_.nodes.size())
      job_.note(facts_.now,
                "a node that ran tasks is gone, so what they wrote is not among the results; it stays in that agent's "
                "folder");
    enter(State::ended);
  }

 private:
  void enter(State state) {
    job_.state = state;
    job_.since = facts_.now;
  }

  [[nodiscard]] bool has_new_life(const Task& task) const {
    return std::ranges::count(floor_.nodes(), task.node, &Node::id) > 0;
  }

  template <class Test>
  [[nodiscard]] int count_workers(Test test) const {
    return static_cast<int>(std::ranges::count_if(
        job_.tasks, [&](const Task& task) { return task.is_worker() && std::invoke(test, task); }));
  }

  // Gang scheduling: the first tasks are placed all together or not at all, so that two jobs cannot each hold half of
  // what they need.
  void start() {
    Job trial = job_;
    Floor floor = floor_;
    job_.reason = request_.cache.empty() ? place_workers(trial, floor) : place_beside_cache(trial, floor);
    if (!job_.reason.empty()) return;
    for (int index = 0; index < request_.servers; ++index)
      floor.place(trial, trial.tasks.emplace_back(Task{.role = Role::server, .index = index}), facts_.now);
    if (request_.evaluator) floor.place(trial, trial.tasks.emplace_back(Task{.role = Role::evaluator}), facts_.now);
    trial.reason.clear();
    job_ = std::move(trial);
    floor_ = std::move(floor);
    enter(State::running);
  }

  // These two return a description of what is missing, or an empty string on success.
  std::string place_workers(Job& trial, Floor& floor) const {
    int placed = 0;
    for (const Node& node : request_.workers == 0 ? floor_.nodes() : std::vector<Node>()) {
      if (floor.has_room(node, request_))
        floor.place(trial, trial.tasks.emplace_back(Task{.index = placed++}), facts_.now, &node);
    }
    for (int index = 0; index < request_.workers; ++index) {
      Task& task = trial.tasks.emplace_back(Task{.index = index});
      task.joins = !floor.place(trial, task, facts_.now);
      placed += task.joins ? 0 : 1;
    }
    const int needed = std::max(1, request_.min_workers > 0 ? request_.min_workers : request_.workers);
    if (placed >= needed) return "";
    return cat("there is room for ", placed, " of its ", needed, " workers on ", floor_.nodes().size(), " nodes",
               request_.each.gpus > 0 ? cat("; each needs ", counted(request_.each.gpus, "GPU")) : "");
  }

  std::string place_beside_cache(Job& trial, Floor& floor) const {
    if (facts_.holders.empty()) return facts_.problem_with_cache;
    for (const store::ignite::Holder& holder : facts_.holders) {
      const Node* node = floor.beside(holder, request_);
      if (node == nullptr)
        return cat("no agent with room runs beside Ignite's node at ", join(holder.addresses), " (port ", holder.port,
                   ")");
      Task& task = trial.tasks.emplace_back(Task{.index = static_cast<int>(trial.tasks.size())});
      floor.place(trial, task, facts_.now, node);
      const auto own = std::ranges::find_first_of(holder.addresses, node->addresses);
      task.variables =
          store::ignite::variables_for(holder, own == holder.addresses.end() ? holder.addresses.at(0) : *own);
    }
    trial.partitions = partitions_of(facts_);
    return "";
  }

  void keep_running() {
    if (!facts_.holders.empty() && partitions_of(facts_) != job_.partitions) {
      job_.note(facts_.now, "the cache's partitions have moved, so the workers save and start again beside them");
      return restart(request_.grace);
    }
    while (job_.state == State::running && obey(supervise(situation()))) {
    }
    if (job_.state != State::running) return;
    if (facts_.roster) follow_roster(*facts_.roster);
    for (Task& task : job_.tasks) {
      const bool may_start = !task.is_worker() || (facts_.roster && !facts_.roster->over && request_.workers > 0);
      if (task.phase == Phase::waiting && may_start && facts_.now >= task.since) floor_.place(job_, task, facts_.now);
    }
  }

  [[nodiscard]] Situation situation() const {
    using Seen = Supervised::State;
    using Training = Situation::Training;
    const std::optional<Roster>& roster = facts_.roster;
    Situation situation{.training = facts_.is_federated ? Training::federated : Training::rigid,
                        .min_workers = request_.min_workers,
                        .max_restarts = request_.restarts,
                        .restarts = job_.restarts,
                        .seconds = facts_.now - job_.since,
                        .is_stopping = job_.state == State::ending};
    if (roster) situation.training = roster->over ? Training::over : Training::elastic;
    if (roster && !roster->members.empty()) {
      situation.chief_is_gone = std::ranges::none_of(job_.tasks, [&](const Task& task) {
        return cat(task.number) == roster->members[0].task && !task.has_failed();
      });
    }
    for (const Task& task : job_.tasks) {
      const Seen at_rest = task.phase == Phase::waiting ? Seen::waiting : Seen::finished;
      situation.tasks.push_back({.title = task.title(),
                                 .role = task.role,
                                 .index = task.index,
                                 .state = task.is_active()    ? Seen::active
                                          : task.has_failed() ? Seen::failed
                                                              : at_rest,
                                 .status = task.status,
                                 .victim = task.victim,
                                 .hopeless = task.hopeless,
                                 .lost = task.lost,
                                 .halted = task.halt >= 0,
                                 .settled = task.settled,
                                 .member = roster && is_member(task, *roster),
                                 .failures = task.failures,
                                 .seconds = facts_.now - task.since});
    }
    return situation;
  }

  // Carries out the verdict, and returns false if there was nothing to do.
  bool obey(const Verdict& verdict) {
    using Action = Verdict::Action;
    const bool goes_on = verdict.action != Action::stop_all && verdict.action != Action::fail;
    if (goes_on && !verdict.reason.empty()) job_.note(facts_.now, verdict.reason);
    switch (verdict.action) {
      case Action::none: return false;
      case Action::carry_on: job_.tasks[verdict.task].settled = true; break;
      case Action::replace: {
        Task& task = job_.tasks[verdict.task];
        task = {.role = task.role,
                .index = task.index,
                .joins = true,
                .failures = verdict.failures,
                .since = facts_.now + verdict.pause};
        break;
      }
      case Action::stop_all:
        job_.restarts = verdict.failures;
        job_.reason = verdict.reason;
        restart(std::min(request_.grace, kGraceAfterFailure));
        break;
      case Action::restart_all:
        job_.restarts = verdict.failures;
        job_.tasks.clear();
        job_.reason.clear();
        enter(State::waiting);
        job_.since += verdict.pause;
        break;
      case Action::finish: end_job(job_, Outcome::finished, 0, "", facts_.now); break;
      case Action::fail: end_job(job_, Outcome::failed, verdict.status, verdict.reason, facts_.now); break;
    }
    return true;
  }

  static bool is_member(const Task& task, const Roster& roster) {
    return std::ranges::count(roster.members, cat(task.number), &Member::task) > 0;
  }

  void follow_roster(const Roster& roster) {
    // Until the members have ended, one that was left out may end by itself.
    const bool members_have_ended = roster.over && count_workers([&](const Task& task) {
                                                     return task.is_active() && is_member(task, roster);
                                                   }) == 0;
    for (Task& task : job_.tasks) {
      if (members_have_ended && task.is_worker()) halt(task, 0);
      if (!roster.members.empty() && roster.members[0].task == cat(task.number)) mark_as_chief(task);
    }
    if (request_.workers > 0 || roster.over) return;
    // One worker on each node, whichever nodes there are.
    for (const Node& node : floor_.nodes()) {
      const auto is_there = [&](const Task& task) { return task.life == node.life; };
      if (count_workers(is_there) > 0 || !floor_.has_room(node, request_)) continue;
      auto slot = std::ranges::find_if(
          job_.tasks, [](const Task& task) { return task.is_worker() && task.phase == Phase::waiting; });
      if (slot == job_.tasks.end())
        slot = job_.tasks.insert(slot, {.index = count_workers([](const Task&) { return true; }), .joins = true});
      if (facts_.now >= slot->since) floor_.place(job_, *slot, facts_.now, &node);
    }
  }

  void mark_as_chief(const Task& task) {
    std::ranges::stable_partition(job_.nodes, [&](const std::string& node) { return node != task.node; });
  }

  void restart(double grace) {
    for (Task& task : job_.tasks) halt(task, grace);
    enter(State::ending);
  }

  void wind_down() {
    const bool workers_have_ended = count_workers(&Task::is_active) == 0;
    for (Task& task : job_.tasks) {
      if (task.role == Role::server && workers_have_ended && task.is_active()) task.halt = 0;
      if (task.role == Role::evaluator && facts_.now - job_.since > kEvaluatorSeconds) halt(task, request_.grace);
      if (task.is_worker() && task.index == 0 && !facts_.roster) mark_as_chief(task);
    }
    if (std::ranges::any_of(job_.tasks, &Task::is_active)) return;
    if (job_.outcome == Outcome::none) obey(supervise(situation()));
    if (job_.outcome == Outcome::none) return;
    for (const Task& task : job_.tasks) {
      if (job_.outcome != Outcome::finished || task.role != Role::evaluator || !task.has_failed() || task.lost)
        continue;
      job_.outcome = Outcome::failed;
      job_.status = task.status;
      job_.reason = cat("training has finished, but the ", task.title(), " failed with status ", task.status);
    }
    enter(State::collecting);
  }

  [[nodiscard]] bool has_all_results() const {
    return std::ranges::all_of(job_.nodes, [&](const std::string& id) {
      return job_.results.contains(id) ||
             (facts_.trusts_absence && std::ranges::count(floor_.nodes(), id, &Node::id) == 0);
    });
  }

  Job& job_;
  const Request& request_;
  Floor& floor_;
  const Facts& facts_;
};

}  // namespace

void advance(Job& job, Floor& floor, const Facts& facts) { Move(job, floor, facts).make(); }

void end_job(Job& job, Job::Outcome outcome, int status, std::string reason, double now) {
  if (job.state >= State::collecting) return;
  for (Task& task : job.tasks) {
    // Servers hold a part of what the workers save, and an evaluator has the last checkpoint still to judge.
    if (task.is_worker() || (task.role == Role::evaluator && outcome != Outcome::finished))
      halt(task, job.request.grace);
  }
  if (job.outcome != Outcome::none) return;
  job.outcome = outcome;
  job.status = status;
  job.reason = std::move(reason);
  job.state = State::ending;
  job.since = now;
}

}  // namespace covey::cluster
