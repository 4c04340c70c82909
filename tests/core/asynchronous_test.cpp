#include <atomic>
#include <filesystem>
#include <random>

#include "../toy.h"
#include "covey/privacy.h"
#include "ranks.h"

namespace covey::test {
namespace {

using testing::Each;
using testing::FloatNear;
using testing::HasSubstr;

std::vector<Toy::Shape> sizes() { return {3, 40'001, 17}; }

void pause(double milliseconds) {
  std::this_thread::sleep_for(std::chrono::duration<double, std::milli>(milliseconds));
}

StepResult step_by(Toy& toy, double gradient) {
  toy.backward([&](double, std::size_t) { return gradient; });
  return toy.step();
}

void join(const Toy& toy) {
  while (toy.strategy->stand_in()) continue;
}

void expect_all(const Toy& toy, double weight, double tolerance = 0) {
  for (std::size_t index = 0; index < toy.strategy->arena().size(); ++index) {
    const auto [least, most] = std::ranges::minmax(toy.weights(index));
    EXPECT_THAT((std::array{least, most}), Each(FloatNear(weight, tolerance))) << "in parameter " << index;
  }
}

TEST(Asynchronous, IntegerUpdatesUnderRandomDelaysAddUpExactly) {
  const std::vector<TrainingOptions> all = {{.strategy = "distributed-hogwild"},
                                            {.strategy = "distributed-hogwild", .exchange_every = 3},
                                            {.strategy = "distributed-hogwild", .exchange_every = 70},
                                            {.strategy = "distributed-hogwild", .group_size = 2},
                                            {.strategy = "parameter-server", .staleness = kUnbounded},
                                            {.strategy = "parameter-server", .group_size = 2, .staleness = 1}};
  for (const TrainingOptions& options : all) {
    run({4, Spread::pairs}, [&](const Group& group) {
      Toy toy(group, sizes(), SGD{.lr = 1}, options);
      const int team = group.rank() / static_cast<int>(options.group_size.value_or(1));
      std::mt19937 updates(team);
      std::mt19937 delays(group.rank());
      std::array sum = {0.0};
      for (int round = 0; round < 2; ++round) {
        for (int step = 0; step < 40 + 25 * team; ++step) {
          const int update = static_cast<int>(updates() % 9) - 3;
          step_by(toy, -update);
          sum[0] += update / static_cast<double>(options.group_size.value_or(1));
          pause(delays() % 8 == 0 ? delays() % 6 : 0);
        }
        join(toy);
      }
      group.all_reduce(sum);
      expect_all(toy, sum[0]);
    });
  }
}

// Each group alone reaches the minimum between two exchanges, so a plain sum of four would overshoot threefold.
TEST(DistributedHogwild, ConvergesWhenExchangesAreRare) {
  run({4}, [](const Group& group) {
    Toy toy(group, {64}, SGD{.lr = 0.05}, {.strategy = "distributed-hogwild", .exchange_every = 100});
    for (int step = 0; step < 3000; ++step) {
      toy.backward([](double weight, std::size_t) { return weight - 1; });
      toy.step();
      if (step % 100 == 0) pause(5), group.barrier();
    }
    join(toy);
    expect_all(toy, 1, 0.05);
  });
}

// Element r counts the updates of worker r.
TEST(ParameterServer, TheStalenessBoundHoldsUnderScriptedDelays) {
  for (const int bound : {1, 3}) {
    run({3, Spread::own_hosts}, [&](const Group& group) {
      Toy toy(group, {3}, SGD{.lr = 1}, {.strategy = "parameter-server", .staleness = bound});
      float furthest = 0;
      for (int step = 1; step <= 24; ++step) {
        if (step % 12 == 1 + 4 * group.rank()) pause(150);
        toy.backward([&](double, std::size_t i) { return std::cmp_equal(i, group.rank()) ? -1 : 0; });
        toy.step();
        furthest = std::max(furthest, static_cast<float>(step) - std::ranges::min(toy.weights(0)));
      }
      std::array most = {furthest};
      join(toy);
      group.all_reduce(most, Op::max);
      EXPECT_EQ(most[0], bound);
    });
  }
}

// Rank 1 begins only when rank 0 has finished.
TEST(Asynchronous, UnboundedStrategiesWaitForNobody) {
  for (const TrainingOptions& options :
       std::vector<TrainingOptions>{{.strategy = "parameter-server", .staleness = kUnbounded},
                                    {.strategy = "downpour", .server_lr = 0.01},
                                    {.strategy = "hogwild"},
                                    {.strategy = "distributed-hogwild"}}) {
    std::atomic<bool> finished = false;
    run({2}, [&](const Group& group) {
      Toy toy(group, sizes(), SGD{.lr = 1}, options);
      if (group.rank() == 1) finished.wait(false);
      for (int step = 0; step < 10; ++step) step_by(toy, -1);
      finished = true;
      finished.notify_all();
      join(toy);
      double by_adagrad = 0;
      for (int update = 1; update <= 20; ++update) by_adagrad += 0.01 / std::sqrt(update);
      expect_all(toy, options.strategy == "downpour" ? by_adagrad : 20, 1e-6);
    });
  }
}

TEST(Asynchronous, AWorkerInACollectiveCallHoldsNobodyUp) {
  for (const TrainingOptions& options : std::vector<TrainingOptions>{{.strategy = "parameter-server", .staleness = 1},
                                                                     {.strategy = "local-sgd", .local_steps = 2},
                                                                     {.strategy = "federated", .local_steps = 2}}) {
    run({2}, [&](const Group& group) {
      Toy toy(group, sizes(), SGD{.lr = 1}, options);
      for (int epoch = 0; epoch < 2; ++epoch) {
        for (int step = 0; step < 3 + 6 * group.rank(); ++step) step_by(toy, -1);
        group.barrier();
      }
      join(toy);
      std::vector first(toy.weights(1).begin(), toy.weights(1).end());
      group.broadcast(first);
      EXPECT_GT(std::ranges::min(first), 6);
      EXPECT_TRUE(std::ranges::equal(toy.weights(1), first));
    });
  }
}

TEST(ParameterServer, ABackupWorkersLateGradientIsDropped) {
  std::atomic<int> finished = 0;
  run({3}, [&](const Group& group) {
    Toy toy(group, sizes(), SGD{.lr = 1}, {.strategy = "parameter-server", .backup_workers = 1});
    while (group.rank() == 2 && finished < 2) pause(1);
    for (int step = 0; step < 5 && group.rank() < 2; ++step) EXPECT_TRUE(step_by(toy, -1 - 2 * group.rank()).applied);
    ++finished;
    if (group.rank() == 2) {
      EXPECT_TRUE(step_by(toy, 1000).late);
    }
    expect_all(toy, 10);
    join(toy);
  });
}

TEST(Downpour, PushesSumsAndOthersWaitForTheWarmStart) {
  std::atomic<int> warmed = 0;
  run({2}, [&](const Group& group) {
    Toy toy(group, sizes(), Adagrad{.lr = 1}, {.strategy = "downpour", .n_fetch = 2, .n_push = 3, .warm_start = 6});
    for (int step = 0; step < 7 && group.rank() == 0; ++step) pause(20), ++warmed, step_by(toy, -1);
    if (group.rank() == 1) {
      EXPECT_TRUE(step_by(toy, 1000).late);
      EXPECT_GE(warmed, 6);
    }
    join(toy);
    expect_all(toy, 1 + 3 / std::sqrt(18) + 1 / std::sqrt(19), 1e-6);
  });
}

// Every element does the same at its own fragment's offset, so one number stands for each fragment.
TEST(LocalSgd, StreamedFragmentsFollowAPlainReference) {
  run({2, Spread::own_hosts}, [](const Group& group) {
    Toy toy(group, {16, 16}, SGD{.lr = 0.1},
            {.strategy = "local-sgd",
             .local_steps = 6,
             .fragments = 2,
             .overlap_steps = 2,
             .outer_lr = 0.7,
             .outer_momentum = 0.9});
    struct Fragment {
      double global = 0, velocity = 0;
      std::array<double, 2> local{}, sent{};
    };
    std::array<Fragment, 2> fragments;
    for (int step = 1; step <= 25; ++step) {
      toy.strategy->set_samples(1 + 2 * group.rank());
      toy.backward([&](double weight, std::size_t) { return weight - 1 - 4 * group.rank(); });
      toy.step();
      for (int index = 0; index < 2; ++index) {
        auto& [global, velocity, local, sent] = fragments[index];
        for (const int rank : {0, 1}) local[rank] -= 0.1 * (local[rank] - 1 - 4 * rank);
        if (step % 6 == 3 * (index + 1) % 6) sent = local;
        if (step > 2 && (step - 2) % 6 == 3 * (index + 1) % 6) {
          const double gradient = global - (sent[0] + 3 * sent[1]) / 4;
          velocity = 0.9 * velocity + gradient;
          global -= 0.7 * (gradient + 0.9 * velocity);
          for (const int rank : {0, 1}) local[rank] += global - sent[rank];
        }
        ASSERT_NEAR(toy.weights(index)[0], local[group.rank()], 1e-4) << "step " << step;
      }
    }
    join(toy);
  });
}

TEST(Federated, AveragesBySamplesAndGoesOnWithoutAClientThatLeaves) {
  run({3, Spread::own_hosts}, [](const Group& group) {
    Toy toy(group, sizes(), SGD{.lr = 1}, {.strategy = "federated", .local_steps = 2});
    for (int step = 1; step <= (group.rank() == 2 ? 3 : 4); ++step) {
      toy.strategy->set_samples(group.rank() + 1);
      step_by(toy, -3 * group.rank());
      if (step == 2) expect_all(toy, (2 * 6 + 3 * 12) / 6.0, 1e-5);
    }
    if (group.rank() == 2) return;
    join(toy);
    expect_all(toy, 8 + 2 * 6 / 3.0, 1e-5);
  });
}

TEST(Federated, ClipsAddsNoiseAndStopsAtABudgetThatSurvivesACrash) {
  const auto folder = std::filesystem::path(testing::TempDir()) / cat("covey-privacy-", getpid());
  const double budget = privacy_epsilon(1, 0.01, 5, 1e-5) + 1;
  for (const bool resumes : {false, true}) {
    run({2}, [&](const Group& group) {
      Toy toy(group, {10'000}, SGD{.lr = 1},
              {.strategy = "federated", .local_steps = 1, .dp_clip = 100, .dp_noise = 0.01, .dp_epsilon = budget});
      if (resumes) toy.strategy->load(folder, toy.state());
      int rounds = 1;
      for (; !step_by(toy, -1000 * group.rank()).exhausted && (resumes || rounds < 3); ++rounds) {
        if (rounds == 1 && !resumes) toy.strategy->save(folder, toy.state());
      }
      // The checkpoint has one round, and two more were spent before the crash.
      EXPECT_EQ(rounds, resumes ? 2 : 3);
      if (resumes) {
        EXPECT_FALSE(step_by(toy, 1).applied);
      }
      join(toy);
      EXPECT_NEAR(toy.strategy->status().epsilon, privacy_epsilon(1, 0.01, resumes ? 5 : 3, 1e-5), 1e-3);
      double sum = 0;
      double squares = 0;
      for (const double weight : toy.weights(0)) sum += weight, squares += weight * weight;
      EXPECT_NEAR(sum / 1e4, 3 * 0.5, 0.06);
      EXPECT_NEAR(squares / 1e4 - std::pow(sum / 1e4, 2), 3 * 0.25, 0.08);
    });
  }
  std::filesystem::remove_all(folder);
}

TEST(Asynchronous, ARequestToStopReachesAll) {
  for (const std::string strategy : {"hogwild", "downpour", "local-sgd", "federated"}) {
    run({3}, [&](const Group& group) {
      Toy toy(group, {8}, SGD{}, {.strategy = strategy});
      if (group.rank() == 1) toy.strategy->requests().stop = true;
      while (group.rank() < 2 && !step_by(toy, 1).stop) continue;
      join(toy);
      EXPECT_TRUE(toy.strategy->status().was_asked_to_stop);
    });
  }
}

TEST(Asynchronous, RefusesWhatCannotBe) {
  const auto refusal = [](const TrainingOptions& options) {
    return errors_of({2, Spread::own_hosts}, [&](const Group& group) { Toy(group, {8}, SGD{}, options); });
  };
  EXPECT_THAT(refusal({.strategy = "hogwild"}), Each(HasSubstr("use distributed-hogwild")));
  EXPECT_THAT(refusal({.staleness = 1}), Each(HasSubstr("staleness is a setting of parameter-server")));
  EXPECT_THAT(refusal({.strategy = "downpour", .servers = "apart"}), Each(HasSubstr("add --servers")));
  EXPECT_THAT(refusal({.strategy = "downpour", .group_size = 3}), Each(HasSubstr("must divide the 2 workers")));
  EXPECT_THAT(refusal({.strategy = "federated", .dp_clip = 1}), Each(HasSubstr("both dp_clip and dp_noise")));
}

}  // namespace
}  // namespace covey::test
