// The pure decisions: who is in an elastic job's next generation, and what a cluster does with a job.
#include <numeric>
#include <random>

#include "cluster/scheduler.h"
#include "covey/sampler.h"
#include "ranks.h"

namespace covey {
namespace {

using testing::HasSubstr;

// Of generation 3, whose members are a, b and c.
Roster last(int least = 1) {
  return {.generation = 3, .members = {{"a", "A"}, {"b", "B"}, {"c", "C"}}, .holders = 3, .least = least};
}

Candidate waiting(const std::string& id, std::int64_t steps, bool prepared = false) {
  return {.member = {id, id}, .leaves = 3, .progress = {steps}, .prepared = prepared};
}

std::string verdict(const Roster& roster, const std::vector<Candidate>& live, const std::set<std::string>& gone = {}) {
  const Decision decision = decide(roster, live, gone);
  if (!decision.next) return decision.reason;
  std::string ids;
  for (const Member& member : decision.next->members) ids += member.id;
  return cat(decision.next->connects ? "" : "settles ", ids.insert(decision.next->holders, "+"), " at ",
             decision.next->progress.steps);
}

TEST(Roster, WaitsForEveryLivingMemberAndForTheMinimum) {
  Candidate busy = waiting("b", 7);
  busy.leaves = -1;
  EXPECT_THAT(verdict(last(), {waiting("a", 7), busy}), HasSubstr("rank 1 (B)"));
  EXPECT_THAT(verdict(last(3), {waiting("c", 7), waiting("b", 7)}), HasSubstr("needs 3 and has 2"));
  EXPECT_EQ(verdict(last(3), {waiting("n", 0), waiting("c", 7), waiting("b", 7)}), "bc+n at 7");
}

TEST(Roster, AStepCountsIfAnyoneMayHaveCommittedIt) {
  EXPECT_EQ(verdict(last(), {waiting("a", 7, true), waiting("b", 7)}), "ab+ at 7");
  EXPECT_EQ(verdict(last(), {waiting("a", 7, true), waiting("b", 7, true), waiting("n", 0)}), "settles ab+ at 8");
  EXPECT_EQ(verdict(last(3), {waiting("a", 7, true), waiting("b", 8)}), "settles ab+ at 8");
}

TEST(Roster, NewcomersBeginAgainOnlyWhenAllMembersAreKnownToBeGone) {
  const std::vector live = {waiting("m", 0), waiting("n", 40), waiting("o", -1)};
  EXPECT_THAT(verdict(last(), live, {"a", "b"}), HasSubstr("workers on C"));
  EXPECT_EQ(verdict(last(), live, {"a", "b", "c"}), "n+mo at 40");
}

TEST(Roster, LeavesOutWhoeverCannotReachTheRest) {
  std::vector live = {waiting("a", 7), waiting("b", 7), waiting("c", 7), waiting("n", 0)};
  live[0].unreachable = {"b", "c"};
  live[1].unreachable = {"n"};
  EXPECT_EQ(verdict(last(), live), "bc+ at 7");
  EXPECT_FALSE(has_newcomer(last(), live));
  live[1].unreachable.clear();
  EXPECT_TRUE(has_newcomer(last(), live));
}

TEST(Sampler, PartsGiveWholeBatchesAndEachSampleOnce) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    SamplerOptions options{.batch_size = 1 + static_cast<std::int64_t>(random() % 9), .shuffle = true};
    options.parts.resize(1 + random() % 5);
    for (std::int64_t& part : options.parts) part = static_cast<std::int64_t>(random() % 20);
    const std::int64_t samples = std::accumulate(options.parts.begin(), options.parts.end(), std::int64_t{0});
    std::map<std::int64_t, std::int64_t> missing;
    for (int rank = 0; rank < std::ssize(options.parts); ++rank) {
      Sampler sampler(rank, static_cast<int>(options.parts.size()), samples, options);
      std::multiset<std::int64_t> seen;
      while (const auto share = sampler.next()) {
        missing.try_emplace(sampler.position().offset, share->total).first->second -= std::ssize(share->indices);
        seen.insert(share->indices.begin(), share->indices.end());
      }
      std::vector<std::int64_t> all(options.parts[rank]);
      std::iota(all.begin(), all.end(), 0);
      EXPECT_THAT(seen, testing::ElementsAreArray(all));
    }
    EXPECT_THAT(missing, testing::Each(testing::Pair(testing::_, 0)));
  }
}

using cluster::Job;
using cluster::Task;

struct Scene {
  std::vector<cluster::Node> nodes = {{"x", "x1", "x", "10.0.0.1", {}, {2, 1000, 2}},
                                      {"y", "y1", "y", "", {"172.17.0.1", "10.0.0.2"}, {4, 1000, 0}}};
  std::vector<Job> jobs;
  cluster::Facts facts;

  std::string after(double seconds) {
    facts.now += seconds;
    cluster::Floor floor(nodes, jobs);
    std::vector<std::string> lines;
    for (Job& job : jobs) {
      advance(job, floor, facts);
      lines.push_back(job.condition());
      for (const Task& task : job.tasks)
        lines.back() += task.is_active() ? cat(" ", task.node, task.halt < 0 ? "" : "!") : " -";
    }
    return join(lines);
  }

  void end(int task, int status, bool victim = false) {
    jobs[0].tasks[task].phase = Task::Phase::ended;
    jobs[0].tasks[task].status = status;
    jobs[0].tasks[task].victim = victim;
  }
};

TEST(Scheduler, PlacesAllTasksOrNoneAndBooksNothingTwice) {
  Scene scene;
  for (const int workers : {4, 3, 2}) scene.jobs.push_back({.request = {.workers = workers}});
  EXPECT_EQ(scene.after(0), "running y x y x, waiting, running y y");
  EXPECT_EQ(scene.jobs[0].tasks[0].address, "10.0.0.2");
  scene.jobs.assign(3, {.request = {.workers = 1, .each = {.gpus = 1}}});
  EXPECT_EQ(scene.after(0), "running x, running x, waiting");
  EXPECT_THAT(scene.jobs[1].tasks[0].gpus, testing::ElementsAre(1));
}

TEST(Scheduler, RestartsAllWithBackOffAndBlamesNoVictim) {
  Scene scene{.jobs = {{.request = {.workers = 3, .restarts = 2}}}};
  for (const double pause : {0.5, 1.0, 0.0}) {
    EXPECT_EQ(scene.after(0.1), "running y x y");
    scene.end(0, 1, true);
    scene.end(1, 9);
    EXPECT_EQ(scene.after(1), "restarting - - y!");
    scene.end(2, 143);
    EXPECT_EQ(scene.after(0), pause > 0 ? "waiting" : "ending - - -");
    EXPECT_EQ(scene.after(pause - 0.05), pause > 0 ? "waiting" : "ending - - -");
  }
  EXPECT_EQ(cat(scene.jobs[0].status, ": ", scene.jobs[0].reason), "9: worker 1 (x) failed with status 9");
}

TEST(Scheduler, ReplacesOnlyTheLostWorkerOfAnElasticJob) {
  Scene scene{.jobs = {{.request = {.workers = 2, .min_workers = 1, .restarts = 0}}}};
  EXPECT_EQ(scene.after(0), "running y x");
  scene.facts.roster.emplace();
  scene.facts.trusts_absence = false;
  scene.nodes.erase(scene.nodes.begin());
  EXPECT_EQ(scene.after(1), "running y x");
  scene.facts.trusts_absence = true;
  EXPECT_EQ(scene.after(1), "running y -");
  EXPECT_EQ(scene.after(1), "running y y");
  EXPECT_TRUE(scene.jobs[0].tasks[1].joins);
  scene.end(0, 5);
  EXPECT_EQ(scene.after(1), "running - y");
  scene.end(1, 6);
  scene.after(1);
  EXPECT_EQ(scene.jobs[0].outcome, Job::Outcome::failed);
}

}  // namespace
}  // namespace covey
