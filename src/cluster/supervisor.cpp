#include "cluster/supervisor.h"

#include <cmath>
#include <functional>

#include "base/text.h"

namespace covey::cluster {
namespace {

using Action = Verdict::Action;
using State = Supervised::State;
using Training = Situation::Training;
using Test = std::function<bool(const Supervised&)>;

// The pause before a restart stays short, since a whole job may be waiting for it.
double back_off(int failures) { return std::min(8.0, std::pow(2.0, failures - 2)); }

bool is_unsettled(const Supervised& task) { return task.state == State::failed && !task.settled; }

int count_workers(const Situation& job, const Test& test) {
  return static_cast<int>(std::ranges::count_if(
      job.tasks, [&](const Supervised& task) { return task.role == Role::worker && test(task); }));
}

bool has_worker(const Situation& job, State state) {
  return count_workers(job, [&](const Supervised& task) { return task.state == state; }) > 0;
}

// Returns the task to blame, or a negative number. A task's own failure explains more than a lost host, and either
// explains more than a victim's failure.
int most_to_blame(const Situation& job, const Test& is_suspect) {
  const auto excuse = [](const Supervised& task) {
    return std::tuple(task.victim, task.lost, !task.hopeless, task.order);
  };
  int blamed = -1;
  for (int index = 0; index < std::ssize(job.tasks); ++index) {
    if (is_suspect(job.tasks[index]) && (blamed < 0 || excuse(job.tasks[index]) < excuse(job.tasks[blamed])))
      blamed = index;
  }
  return blamed;
}

std::string fate_of(const Supervised& task) {
  return task.lost ? cat(task.title, " was lost with its node") : cat(task.title, " failed with status ", task.status);
}

Verdict fail_for(const Situation& job, int blamed, std::string_view more = "") {
  const Supervised& task = job.tasks[blamed];
  return {.action = Action::fail, .task = blamed, .status = task.status, .reason = cat(fate_of(task), more)};
}

// Fails the job for a reason other than one task's failure.
Verdict give_up(const Situation& job, std::string reason) {
  const int blamed = most_to_blame(job, [](const Supervised& task) {
    return task.role == Role::worker && task.state == State::failed && !task.halted;
  });
  return {.action = Action::fail,
          .task = blamed,
          .status = blamed < 0 ? kLostStatus : job.tasks[blamed].status,
          .reason = std::move(reason)};
}

Verdict replace(const Situation& job, int index) {
  const Supervised& task = job.tasks[index];
  const int failures = (task.seconds > kSteadySeconds ? 0 : task.failures) + (task.lost ? 0 : 1);
  if (task.lost || (failures <= job.max_restarts && !task.hopeless)) {
    return {.action = Action::replace,
            .task = index,
            .failures = failures,
            .pause = back_off(failures + task.losses),
            .reason = task.lost && task.losses > 0 ? "" : fate_of(task) + "; it starts again"};
  }
  const int others = count_workers(job, [&](const Supervised& other) {
    return &other != &task && (other.state != State::failed || !other.settled);
  });
  if (task.role == Role::worker && others < (job.others_may_join ? 1 : job.min_workers)) return fail_for(job, index);
  return {.action = Action::carry_on,
          .task = index,
          .reason = fate_of(task) + (task.hopeless ? "; it would only fail again" : "; it has no restarts left")};
}

Verdict after_failure(const Situation& job, int index) {
  const Supervised& task = job.tasks[index];
  const bool is_worker = task.role == Role::worker;
  if (task.role == Role::evaluator || job.training == Training::elastic) return replace(job, index);
  if (job.training == Training::over) {
    if (is_worker && task.member && !task.lost) return fail_for(job, index, " after training had ended");
    return {.action = Action::carry_on, .task = index};
  }
  const int left = count_workers(job, [](const Supervised& other) { return other.state != State::failed; });
  if (job.training == Training::federated && is_worker && task.index > 0 && !task.victim && left >= job.min_workers)
    return {.action = Action::carry_on, .task = index, .reason = cat(fate_of(task), "; ", left, " workers are left")};
  return {.action = Action::stop_all,
          .task = index,
          .failures = job.seconds > kSteadySeconds ? 0 : job.restarts,
          .status = task.status,
          .reason = fate_of(task)};
}

// Only now is it known who is to blame, since a victim may have been the first to report.
Verdict after_all_have_stopped(const Situation& job) {
  const auto restart = [](int blamed, int failures, std::string reason) {
    return Verdict{Action::restart_all, blamed, failures, back_off(failures), 0, std::move(reason)};
  };
  const int lost = most_to_blame(job, [](const Supervised& task) { return is_unsettled(task) && task.lost; });
  // A loss is noticed later than the failures that it causes.
  if (lost >= 0 && job.may_wait) {
    Verdict verdict = restart(lost, job.restarts, fate_of(job.tasks[lost]) + "; all tasks start again");
    verdict.pause = back_off(job.restarts + job.tasks[lost].losses);
    return verdict;
  }
  const int blamed =
      most_to_blame(job, [](const Supervised& task) { return is_unsettled(task) && (task.lost || !task.halted); });
  if (blamed < 0) return restart(-1, job.restarts, "");
  if (lost >= 0 || job.tasks[blamed].hopeless || job.restarts >= job.max_restarts) return fail_for(job, blamed);
  return restart(blamed, job.restarts + 1, fate_of(job.tasks[blamed]) + "; all tasks start again");
}

}  // namespace

Verdict supervise(const Situation& job) {
  if (job.is_stopping)
    return std::ranges::count(job.tasks, State::active, &Supervised::state) > 0 ? Verdict()
                                                                                : after_all_have_stopped(job);
  if (const int failed = most_to_blame(job, is_unsettled); failed >= 0) return after_failure(job, failed);
  if (job.training == Training::elastic && !job.may_wait)
    return give_up(job, cat("the job has waited too long with fewer workers than --min ", job.min_workers));
  if (has_worker(job, State::active)) return {};
  if (has_worker(job, State::finished)) {
    if (!job.chief_is_gone) return {.action = Action::finish};
    return give_up(job, "the chief failed at the end, and nobody took its place, so its last save may be missing");
  }
  if (job.training == Training::over) return give_up(job, "all workers were lost after training had ended");
  return has_worker(job, State::waiting) ? Verdict() : give_up(job, "no worker is left");
}

}  // namespace covey::cluster
