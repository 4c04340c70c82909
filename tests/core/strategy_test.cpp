#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>
#include <set>

#include "../toy.h"
#include "ranks.h"

namespace covey::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::FloatEq;
using testing::HasSubstr;

std::vector<Toy::Shape> sizes() { return {1, 70'001, 17, 4096}; }

class Steps : public testing::TestWithParam<Job> {};
INSTANTIATE_TEST_SUITE_P(, Steps, testing::ValuesIn(jobs({1, 2, 3, 5})));

TEST_P(Steps, MomentumFollowsTheMeanWeightedBySamples) {
  for (const bool overlap_forward : {false, true}) {
    run(GetParam(), [&](const Group& group) {
      Toy toy(group, sizes(), SGD{.lr = 0.1, .momentum = 0.5}, {}, {.overlap_forward = overlap_forward});
      const double pull = (2.0 * group.size() + 1) / 3;  // The mean of r, weighted by r, for r from 1 to size.
      double expected = 0;
      double velocity = 0;
      for (int step = 0; step < 5; ++step) {
        toy.strategy->set_samples(group.rank() + 1);
        toy.backward(
            [&](double weight, std::size_t i) { return weight - (group.rank() + 1.0) * static_cast<double>(i % 7); });
        EXPECT_EQ(toy.step().samples, group.size() * (group.size() + 1) / 2);
        velocity = 0.5 * velocity + expected - pull;
        expected -= 0.1 * velocity;
      }
      for (std::size_t index = 0; index < sizes().size(); ++index) {
        for (std::size_t i = 0; const float weight : toy.weights(index))
          ASSERT_NEAR(weight, expected * static_cast<double>(i++ % 7), 1e-4);
      }
    });
  }
}

TEST_P(Steps, GradientsCombineAsChosen) {
  run(GetParam(), [](const Group& group) {
    const auto size = static_cast<float>(group.size());
    const int best = group.size() / 2;
    for (const auto& [combine, expected] : {std::pair(Combine::sum, size * (size + 1) / 2),
                                            {Combine::mean, (size + 1) / 2},
                                            {Combine::min, 1},
                                            {Combine::max, size},
                                            {Combine::best, best + 1}}) {
      Toy toy(group, sizes(), SGD{.lr = 1}, {.combine = combine});
      toy.backward([&](double, std::size_t) { return group.rank() + 1; });
      toy.strategy->requests().loss = std::abs(group.rank() - best);
      toy.step();
      EXPECT_THAT(toy.weights(3), Each(FloatEq(-expected)));
    }
  });
}

TEST_P(Steps, OneRankAloneReadsTheWholeStateAfterTheOthersHaveFinished) {
  run(GetParam(), [](const Group& group) {
    std::vector<double> shares(group.size());
    std::iota(shares.begin(), shares.end(), 1);
    Toy toy(group, sizes(), SGD{.lr = 1, .momentum = 0.9}, {.shares = shares});
    toy.backward([](double, std::size_t i) { return i; });
    toy.step();
    if (group.rank() != 0) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    std::vector<float> velocity(sizes()[1][0]);
    toy.strategy->optimizer_state().read(1, 0, std::as_writable_bytes(std::span(velocity)));
    for (std::size_t i = 0; i < velocity.size(); ++i) ASSERT_FLOAT_EQ(velocity[i], static_cast<float>(i));
  });
}

TEST(Replicas, DriftIsNoticed) {
  const auto errors = errors_of({.size = 2}, [](const Group& group) {
    const Toy toy(group, sizes(), SGD{});
    toy.weights(2)[5] = static_cast<float>(group.rank());
    toy.strategy->stand_in();
  });
  EXPECT_THAT(errors, Each(HasSubstr("differ")));
}

TEST(Replicas, DifferentModelsAndSettingsAreRefused) {
  EXPECT_THAT(errors_of({.size = 2}, [](const Group& group) { const Toy toy(group, {4, 5 + group.rank()}, SGD{}); }),
              Each(AllOf(HasSubstr("p1 as float32 [5]"), HasSubstr("p1 as float32 [6]"))));
  EXPECT_THAT(errors_of({.size = 2}, [](const Group& group) { Toy(group, {4}, SGD{.lr = 1.0 + group.rank()}).step(); }),
              Each(HasSubstr("different optimizer settings")));
}

TEST(Replicas, AnEvaluatorNeverTrains) {
  EXPECT_THAT(error_of([] { const Toy toy(init({.role = Role::evaluator}), {4}, SGD{}); }), HasSubstr("an evaluator"));
}

TEST(Checkpoint, DamageAndOtherModelsAreRefusedAndNothingChanges) {
  const auto folder = std::filesystem::path(testing::TempDir()) / cat("covey-", getpid());
  run({.size = 2}, [&](const Group& group) {
    Toy toy(group, {100}, Adam{});
    toy.backward([](double, std::size_t) { return 1; });
    toy.step();
    toy.strategy->save(folder, toy.state());
    const auto refusal = [&](const Toy& other) {
      const std::string error = error_of([&] { other.strategy->load(folder, other.state()); });
      EXPECT_THAT(other.weights(0), Each(0));
      return error;
    };
    EXPECT_THAT(refusal(Toy(group, {101}, Adam{})), HasSubstr("p0 as float32 [100], but here it is float32 [101]"));
    EXPECT_THAT(refusal(Toy(group, {100}, Adagrad{})), HasSubstr("another optimizer"));
    if (group.rank() == 0) std::fstream(folder / "optimizer.safetensors").seekp(-1, std::ios::end) << "x";
    EXPECT_THAT(refusal(Toy(group, {100}, Adam{})), HasSubstr("optimizer.safetensors is damaged"));
  });
  std::filesystem::remove_all(folder);
}

std::vector<std::vector<std::int64_t>> global_batches(std::int64_t samples, const SamplerOptions& options, int workers,
                                                      int epoch) {
  std::vector<std::vector<std::int64_t>> batches;
  for (int rank = 0; rank < workers; ++rank) {
    Sampler sampler(rank, workers, samples, options);
    sampler.seek({epoch, 0});
    for (std::size_t step = 0; const auto share = sampler.next(); ++step) {
      batches.resize(std::max(batches.size(), step + 1));
      batches[step].insert(batches[step].end(), share->indices.begin(), share->indices.end());
    }
  }
  return batches;
}

TEST(Sampling, GlobalBatchesDependOnTheSeedAndEpochAlone) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const auto draw = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
    const int samples = draw(20, 100);
    const int workers = draw(2, 9);
    SamplerOptions options{.batch_size = draw(1, 30), .shuffle = true, .seed = seed};
    std::set<std::vector<std::int64_t>> orders;
    for (int epoch = 0; epoch < 3; ++epoch) {
      options.shares.clear();
      const auto alone = global_batches(samples, options, 1, epoch);
      for (int rank = 0; rank < workers; ++rank) options.shares.push_back(draw(rank == 0 ? 1 : 0, 5));
      ASSERT_EQ(global_batches(samples, options, workers, epoch), alone);
      std::vector<std::int64_t> order;
      for (const auto& batch : alone) order.insert(order.end(), batch.begin(), batch.end());
      ASSERT_TRUE(std::ranges::is_permutation(order, std::views::iota(0, samples)));
      orders.insert(order);
    }
    ASSERT_EQ(orders.size(), 3U);
  }
}

}  // namespace
}  // namespace covey::test
