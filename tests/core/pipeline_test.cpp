#include <numeric>
#include <random>

#include "pipeline/mailbox.h"
#include "pipeline/micro_batches.h"
#include "pipeline/partition.h"
#include "pipeline/simulation.h"
#include "ranks.h"

namespace covey::pipeline {
namespace {

using Kind = Task::Kind;
using testing::ElementsAre;

// Twelve equal blocks of a millisecond for each row, between two ends that cost next to nothing.
Workload blocks_on(const std::vector<double>& speeds, double link_rate) {
  Workload workload{.units = {{.seconds = 1e-6}}, .rows = 32};
  for (int block = 0; block < 12; ++block) {
    workload.units.push_back({.seconds = 1e-3,
                              .input_bytes = 1e4,
                              .activation_bytes = 1e5,
                              .is_movable = true,
                              .weight_bytes = 4e6,
                              .trained_bytes = 4e6,
                              .trained_weights = 1e6});
  }
  workload.units.push_back({.seconds = 1e-6, .input_bytes = 1e4});
  for (const double speed : speeds)
    workload.machines.push_back(
        {.host = static_cast<int>(workload.machines.size()), .speed = speed, .link_rate = link_rate});
  return workload;
}

Stages stages_of(const Workload& workload, bool uses_all = false) {
  return partition(workload, uses_all).value_or(Stages());
}

std::vector<std::ptrdiff_t> blocks_by_rank(const Workload& workload, const Stages& stages) {
  std::vector<std::ptrdiff_t> counts(workload.machines.size());
  for (std::size_t unit = 0; unit < workload.units.size(); ++unit)
    counts[stages.pipelines.at(0).at(stages.of_unit[unit])] += workload.units[unit].is_movable ? 1 : 0;
  return counts;
}

TEST(Schedule, FeedsTheOtherStagesFirstAndFillsWaitsWithWeightGradients) {
  const std::vector<Task> ready = {
      {Kind::last_backward, 0}, {Kind::backward, 2}, {Kind::backward, 1}, {Kind::start, 3}};
  const Limits limits{.in_flight = 3, .deferred_bytes = 100};
  EXPECT_EQ(next_task(ready, {2, 100}, limits), 3);
  EXPECT_EQ(next_task(ready, {3, 100}, limits), 2);
  EXPECT_EQ(next_task(ready, {2, 101}, limits), kWeightGradient);
  EXPECT_EQ(next_task(std::span(ready).last(1), {3, 1}, limits), kWeightGradient);
  EXPECT_EQ(next_task(std::span(ready).last(1), {3, 0}, limits), kWait);
}

// Any assignment of units to stages is allowed here, even one that visits a stage several times.
TEST(Schedule, NeverDeadlocksAndKeepsToItsLimits) {
  std::mt19937 random(7);  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
  const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  for (int trial = 0; trial < 400; ++trial) {
    const int workers = between(1, 5);
    Workload workload{
        .units = std::vector<Unit>(between(2, 12)), .rows = 24, .row_bytes = 1e3 * between(0, 9), .state_slots = 0};
    Stages stages{.pipelines = {std::vector<int>(workers)},
                  .micro_batches = between(1, 24),
                  .limits = {between(1, 6), 1e4 * between(0, 3)}};
    std::iota(stages.pipelines[0].begin(), stages.pipelines[0].end(), 0);
    for (int rank = 0; rank < workers; ++rank)
      workload.machines.push_back({.host = between(0, 3),
                                   .speed = 0.1 * between(1, 10),
                                   .link_rate = 1e5 * between(1, 99),
                                   .delay = 1e-3 * between(0, 9)});
    std::vector<double> activations(workers);
    std::vector<double> least_work(workers);
    for (Unit& unit : workload.units) {
      unit = {.seconds = 1e-4 * between(1, 50),
              .input_bytes = 1e3 * between(0, 9),
              .activation_bytes = 1e3 * between(1, 9),
              .weight_bytes = 1,
              .trained_bytes = 1.0 * between(0, 1)};
      const bool is_an_end = &unit == workload.units.data() || &unit == &workload.units.back();
      const int stage = stages.of_unit.emplace_back(is_an_end ? 0 : between(0, workers - 1));
      activations[stage] += unit.activation_bytes * workload.rows / stages.micro_batches;
      least_work[stage] += unit.seconds * workload.rows * (2 + unit.trained_bytes);
    }
    const Prediction prediction = simulate(workload, stages);
    for (int stage = 0; stage < workers; ++stage) {
      const double weights = 2.0 * static_cast<double>(workload.units.size());
      EXPECT_LE(prediction.memory[stage],
                (stages.limits.in_flight * activations[stage] + stages.limits.deferred_bytes + weights) * (1 + 1e-9))
          << trial;
      EXPECT_GE(prediction.work[stage], least_work[stage] * (1 - 1e-9)) << trial;
      EXPECT_GE(prediction.seconds, least_work[stage] / workload.machines[stage].speed * (1 - 1e-9)) << trial;
    }
  }
}

TEST(Partition, FollowsTheWorkersSpeeds) {
  const Workload equal = blocks_on({1, 1, 1}, 1e8);
  EXPECT_THAT(blocks_by_rank(equal, stages_of(equal)), ElementsAre(4, 4, 4));
  EXPECT_LT(rating(equal, stages_of(equal)), seconds_of_passes(equal, equal.rows) / 2.5);
  const Workload unequal = blocks_on({0.5, 1}, 1e8);
  EXPECT_THAT(blocks_by_rank(unequal, stages_of(unequal)), ElementsAre(4, 8));
  EXPECT_EQ(stages_of(unequal).pipelines.at(0).at(0), 1);
}

TEST(Partition, LeavesIdleTheWorkersThatDoNotPay) {
  const Workload slow_link = blocks_on({1, 1}, 1e5);
  EXPECT_THAT(blocks_by_rank(slow_link, stages_of(slow_link)), ElementsAre(12, 0));
  EXPECT_GT(blocks_by_rank(slow_link, stages_of(slow_link, true))[1], 0);
  const Workload slow_host = blocks_on({1, 0.02, 1}, 1e8);
  EXPECT_THAT(blocks_by_rank(slow_host, stages_of(slow_host)), ElementsAre(6, 0, 6));
}

TEST(Partition, GivesEveryStageWeightsEvenIfThatDoesNotPay) {
  Workload workload = blocks_on({1, 0.6}, 1e3);
  workload.units[1] = {.seconds = 1e-6, .input_bytes = 9e3, .is_movable = true};
  workload.units[2].input_bytes = 9e3;
  const Stages stages = stages_of(workload, true);
  EXPECT_GT(std::count(stages.of_unit.begin() + 2, stages.of_unit.end(), 1), 0);
}

TEST(Partition, KeepsWithinEachWorkersMemory) {
  Workload workload = blocks_on({1, 1}, 1e8);
  workload.machines[0].memory = 160e6;
  workload.machines[1].memory = 52e6;
  const Stages stages = stages_of(workload);
  EXPECT_THAT(blocks_by_rank(workload, stages), ElementsAre(9, 3));
  EXPECT_EQ(simulate(workload, stages).overflow, 0);
}

TEST(Partition, GoesBackToTheDriverOnlyBetweenBlocks) {
  Workload workload = blocks_on({1, 0.75}, 1e8);
  for (std::size_t unit = 2; unit <= 12; unit += 2) workload.units[unit].is_second_half = true;
  const Stages stages = stages_of(workload);
  EXPECT_THAT(blocks_by_rank(workload, stages), ElementsAre(7, 5));
  EXPECT_TRUE(workload.units[std::ranges::find(stages.of_unit, 1) - stages.of_unit.begin()].is_second_half);
}

TEST(Partition, CutsEachShareByItself) {
  const Stages stages{.pipelines = {{0, 1}, {2, 3}}, .micro_batches = 4};
  const std::vector<std::int64_t> rows = {9, 3, 0, 2, 1};
  EXPECT_THAT(parts_of_shares(stages, rows, 1), ElementsAre(3, 1, 0, 0, 1));
  EXPECT_THAT(parts_of_shares(stages, rows, 2), ElementsAre(0, 0, 0, 2, 0));
}

TEST(Mailbox, CarriesMessagesOfAnyLengthInOrderWhileNobodyReceives) {
  const std::vector<std::size_t> lengths = {1, 3 * kMiB, 64, net::kMaxPayload + 1};
  for (const test::Job& job : test::jobs({2, 3})) {
    test::run(job, [&](const Group& group) {
      Mailbox mailbox(group.communicator(), 5);
      for (const std::size_t length : lengths) {
        const std::vector bytes(length, static_cast<std::byte>(group.rank() + 1));
        for (int rank = 0; rank < group.size(); ++rank) {
          if (rank != group.rank()) mailbox.send(rank, std::array{std::span(bytes)});
        }
      }
      group.barrier();
      std::vector<std::size_t> received(group.size());
      for (std::size_t count = 0; count < lengths.size() * (group.size() - 1); ++count) {
        const auto [sender, bytes] = mailbox.receive(true).value_or(Mailbox::Message());
        const std::size_t length = lengths.at(received[sender]++);
        ASSERT_EQ(bytes.count(), round_up(length, kCacheLine));
        EXPECT_EQ(std::ranges::count(bytes.span(), static_cast<std::byte>(sender + 1)), length);
      }
      EXPECT_FALSE(group.rank() == 0 && mailbox.receive(true));  // The others close theirs.
      mailbox.close();
    });
  }
}

}  // namespace
}  // namespace covey::pipeline
