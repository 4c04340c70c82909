#pragma once

#include <cstdint>
#include <string>
#include <vector>

/// Decides which task is to blame for a failure and what to restart, both for `covey run` and for a cluster.
namespace covey::cluster {

constexpr int kLostStatus = 255;  ///< As ssh reports a lost connection.
/// A task or job that has run for this long starts again with a failure count of zero.
constexpr double kSteadySeconds = 600;

enum class Role : std::uint8_t { worker, server, evaluator };

/// One of a job's tasks, as the supervisor sees it.
struct Supervised {
  /// A task is `waiting` between a failure and its replacement's start.
  enum class State : std::uint8_t { active, waiting, finished, failed };

  std::string title;
  Role role = Role::worker;
  int index = 0;
  State state = State::active;
  int status = 0;
  bool victim = false;    ///< It failed through another's fault.
  bool hopeless = false;  ///< It would only fail again, as for lack of a package.
  bool lost = false;      ///< Its host went away, which is not the job's fault.
  bool halted = false;    ///< It was told to end.
  bool settled = false;   ///< A verdict has dealt with its failure.
  bool member = false;    ///< It is in the roster.
  int failures = 0;       ///< Before this start.
  int losses = 0;         ///< Starts in a row, before this one, that did not reach its host.
  double seconds = 0;     ///< For which this start ran.
  int order = 0;          ///< Failures with lower numbers came earlier.
};

struct Situation {
  /// Which losses the job survives: none (`rigid`), any worker but the first (`federated`), or any (`elastic`). An
  /// elastic job whose training has ended is `over`.
  enum class Training : std::uint8_t { rigid, federated, elastic, over };

  std::vector<Supervised> tasks;
  Training training = Training::rigid;
  int min_workers = 0;
  int max_restarts = 0;
  int restarts = 0;              ///< Of the whole job, so far.
  double seconds = 0;            ///< Since the whole job last started.
  bool is_stopping = false;      ///< All tasks are being ended, after `stop_all`.
  bool chief_is_gone = false;    ///< The first of the roster has failed.
  bool others_may_join = false;  ///< Workers that are none of `tasks` may make up the minimum.
  bool may_wait = true;          ///< The job may wait for lost hosts, and for those workers.
};

struct Verdict {
  enum class Action : std::uint8_t {
    none,         ///< Until something changes.
    carry_on,     ///< Without `task`, which is now settled.
    replace,      ///< Start `task` again after `pause`. It has had `failures`.
    stop_all,     ///< End all tasks, and then ask again. The job has had `failures`.
    restart_all,  ///< After `pause`. The job has had `failures`.
    finish,
    fail  ///< With `status`.
  };

  Action action = Action::none;
  int task = -1;  ///< The one that is blamed, if any is.
  int failures = 0;
  double pause = 0;
  int status = 0;
  std::string reason;  ///< Empty if there is nothing to tell the user.
};

/// Returns the next thing to do. The caller does it and asks again, until the action is `none` or the job has ended.
Verdict supervise(const Situation& job);

}  // namespace covey::cluster
