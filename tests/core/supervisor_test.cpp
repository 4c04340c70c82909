// The supervisor's promises, over random histories of jobs. A failure names its seed.
#include "cluster/supervisor.h"

#include <gmock/gmock.h>

#include <random>

#include "base/text.h"

namespace covey::cluster {
namespace {

using Action = Verdict::Action;
using State = Supervised::State;
using Training = Situation::Training;
using testing::HasSubstr;

Situation job_of(int workers, Training training, int min_workers, int max_restarts) {
  Situation job{.training = training, .min_workers = min_workers, .max_restarts = max_restarts};
  for (int index = 0; index < workers; ++index) job.tasks.push_back({.title = cat("worker ", index), .index = index});
  return job;
}

// Plays a launcher that obeys every verdict, and keeps its own count of what has happened.
class History {
 public:
  explicit History(unsigned seed) : random_(seed) {
    const int workers = 1 + below(4);
    mode_ = static_cast<Training>(below(3));
    job_ = job_of(workers, Training::rigid, 1 + below(workers), below(3));
    job_.others_may_join = below(2) == 0;
    if (below(3) == 0) job_.tasks.push_back({.title = "server", .role = Role::server});
    if (below(4) == 0) job_.tasks.push_back({.title = "evaluator", .role = Role::evaluator});
    only_losses_ = below(4) == 0;
    own_failures_.resize(job_.tasks.size());
  }

  void play() {
    for (int turn = 0; !has_ended_ && !testing::Test::HasFailure(); ++turn) {
      ASSERT_LT(turn, 10'000) << "the job does not end, though its faults have";
      is_calm_ = turn > 300;
      for (int events = 1 + below(2); events > 0; --events) happen();
      for (int verdicts = 0; !has_ended_ && obey(supervise(job_)); ++verdicts) ASSERT_LT(verdicts, 20);
      ASSERT_TRUE(has_ended_ || workers_in(State::active) + workers_in(State::waiting) > 0 || job_.is_stopping)
          << "it waits for nothing";
    }
  }

  static inline std::map<Action, int> seen;

 private:
  int below(int limit) { return static_cast<int>(random_() % limit); }

  [[nodiscard]] int workers_in(State state) const {
    return static_cast<int>(std::ranges::count_if(
        job_.tasks, [&](const Supervised& task) { return task.role == Role::worker && task.state == state; }));
  }

  void happen() {
    const int index = below(static_cast<int>(job_.tasks.size()));
    Supervised& task = job_.tasks[index];
    if (job_.training == Training::rigid && !job_.is_stopping && below(2) == 0) job_.training = mode_;
    if (job_.training == Training::elastic && below(20) == 0) job_.training = Training::over;
    if (task.state == State::waiting && !job_.is_stopping) task.state = State::active;
    if (task.state != State::active || below(2) == 0) return;
    task.halted = job_.is_stopping && below(2) == 0;
    task.state = is_calm_ || below(4) == 0 ? State::finished : State::failed;
    if (task.state == State::finished) return;
    task.lost = only_losses_ || below(4) == 0;
    task.victim = !task.lost && below(3) == 0;
    task.status = task.lost ? kLostStatus : 1 + below(100);
    task.member = below(4) > 0;
    task.order = ++order_;
    own_failures_[index] += task.lost ? 0 : 1;
    if (job_.training == Training::over && task.member && !task.lost && task.role == Role::worker) spoiled_ = true;
  }

  void expect_fair_blame(const Verdict& verdict) const {
    const Supervised& blamed = job_.tasks.at(verdict.task);
    EXPECT_EQ(blamed.state, State::failed);
    EXPECT_THAT(verdict.reason, HasSubstr(blamed.title));
    for (const Supervised& other : job_.tasks) {
      if (other.state != State::failed || other.settled || other.halted) continue;
      EXPECT_FALSE(blamed.victim && !other.victim) << "a victim is blamed";
      EXPECT_TRUE(blamed.victim != other.victim || blamed.lost != other.lost || blamed.order <= other.order);
    }
  }

  bool obey(const Verdict& verdict) {
    ++seen[verdict.action];
    EXPECT_LE(verdict.pause, 8);
    switch (verdict.action) {
      case Action::none: return false;
      case Action::carry_on: carry_on(job_.tasks.at(verdict.task)); break;
      case Action::replace: replace(verdict); break;
      case Action::stop_all:
        EXPECT_LE(job_.training, Training::federated) << "an elastic job never stops as a whole";
        expect_fair_blame(verdict);
        job_.is_stopping = true;
        job_.restarts = verdict.failures;
        break;
      case Action::restart_all: restart_all(verdict); break;
      case Action::finish:
        has_ended_ = true;
        EXPECT_FALSE(spoiled_) << "a member failed after training, and so perhaps in its save";
        EXPECT_EQ(workers_in(State::active), 0);
        EXPECT_GE(workers_in(State::finished), job_.training == Training::federated ? job_.min_workers : 1);
        EXPECT_TRUE(job_.training != Training::rigid || workers_in(State::failed) == 0);
        break;
      case Action::fail:
        has_ended_ = true;
        EXPECT_NE(verdict.status, 0);
        EXPECT_NE(verdict.reason, "");
        EXPECT_TRUE(!only_losses_ || job_.training == Training::over) << "lost hosts have used up restarts";
        if (!job_.is_stopping) break;
        expect_fair_blame(verdict);
        EXPECT_EQ(charged_restarts_, job_.max_restarts);
        break;
    }
    return true;
  }

  void carry_on(Supervised& task) {
    task.settled = true;
    if (task.role == Role::evaluator || job_.training == Training::over) return;
    if (job_.training == Training::elastic) {
      EXPECT_GT(own_failures_[&task - job_.tasks.data()], job_.max_restarts) << "it had restarts left";
      return;
    }
    EXPECT_EQ(job_.training, Training::federated) << "the others would wait for it";
    EXPECT_TRUE(task.role == Role::worker && task.index > 0);
  }

  void replace(const Verdict& verdict) {
    Supervised& task = job_.tasks.at(verdict.task);
    EXPECT_TRUE(job_.training == Training::elastic || task.role == Role::evaluator);
    EXPECT_EQ(verdict.failures, own_failures_[verdict.task]);
    EXPECT_LE(verdict.failures, job_.max_restarts);
    EXPECT_GT(verdict.pause, 0);
    task = {.title = task.title,
            .role = task.role,
            .index = task.index,
            .state = State::waiting,
            .failures = verdict.failures,
            .losses = task.lost ? task.losses + 1 : 0};
  }

  void restart_all(const Verdict& verdict) {
    EXPECT_THAT(job_.tasks, testing::Each(testing::Field(&Supervised::state, testing::Ne(State::active))));
    expect_fair_blame(verdict);
    const auto is_loss = [](const Supervised& task) { return task.lost && !task.settled; };
    charged_restarts_ += std::ranges::any_of(job_.tasks, is_loss) ? 0 : 1;
    EXPECT_EQ(verdict.failures, charged_restarts_);
    EXPECT_LE(charged_restarts_, job_.max_restarts);
    for (Supervised& task : job_.tasks) task = {.title = task.title, .role = task.role, .index = task.index};
    std::ranges::fill(own_failures_, 0);
    job_.restarts = verdict.failures;
    job_.training = Training::rigid;
    job_.is_stopping = false;
  }

  std::mt19937 random_;
  Situation job_;
  Training mode_;
  std::vector<int> own_failures_;
  int charged_restarts_ = 0;
  int order_ = 0;
  bool only_losses_ = false;
  bool is_calm_ = false;
  bool spoiled_ = false;
  bool has_ended_ = false;
};

TEST(Supervisor, KeepsItsPromisesInRandomHistories) {
  for (unsigned seed = 0; seed < 3000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    History(seed).play();
  }
  EXPECT_THAT(History::seen,
              testing::AllOf(testing::SizeIs(7), testing::Each(testing::Pair(testing::_, testing::Gt(100)))));
}

TEST(Supervisor, CountsAnewAfterASteadyRun) {
  for (const Training training : {Training::rigid, Training::elastic}) {
    Situation job = job_of(2, training, 2, 1);
    job.restarts = job.tasks[1].failures = 1;
    job.seconds = job.tasks[1].seconds = kSteadySeconds + 1;
    job.tasks[1].state = State::failed;
    const Verdict verdict = supervise(job);
    EXPECT_EQ(verdict.action, training == Training::rigid ? Action::stop_all : Action::replace);
    EXPECT_EQ(verdict.failures, training == Training::rigid ? 0 : 1);
  }
}

TEST(Supervisor, AJobWhoseChiefHadNoSuccessorHasNotFinished) {
  Situation job = job_of(2, Training::over, 1, 3);
  job.tasks[0].state = State::waiting;
  job.tasks[1].state = State::finished;
  EXPECT_EQ(supervise(job).action, Action::finish);
  job.chief_is_gone = true;
  EXPECT_EQ(supervise(job).action, Action::fail);
  EXPECT_THAT(supervise(job).reason, HasSubstr("last save"));
}

TEST(Supervisor, GivesUpOnLostHostsOnceItMayNotWait) {
  Situation job = job_of(1, Training::rigid, 1, 3);
  job.tasks[0] = {.state = State::failed, .status = kLostStatus, .lost = true};
  job.is_stopping = true;
  EXPECT_EQ(supervise(job).action, Action::restart_all);
  job.may_wait = false;
  EXPECT_EQ(supervise(job).status, kLostStatus);
  job = job_of(2, Training::elastic, 2, 3);
  job.may_wait = false;
  EXPECT_THAT(supervise(job).reason, HasSubstr("--min 2"));
}

}  // namespace
}  // namespace covey::cluster
