#include <random>

#include "engine/make_strategy.h"
#include "kernels/codec.h"
#include "kernels/product.h"
#include "plan/advice.h"
#include "plan/balance.h"
#include "plan/cost.h"
#include "plan/planner.h"
#include "ranks.h"

namespace covey::test {
namespace {

using plan::Choice;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;

Matrix random_matrix(std::mt19937& random, std::size_t rows, std::size_t columns) {
  Matrix matrix = Matrix::allocate(rows, columns, DType::float32);
  for (float& value : matrix.as<float>()) value = std::normal_distribution<float>()(random);
  return matrix;
}

// The bits must be those of the plain loop, since that is what makes them the same on every CPU.
TEST(Product, HasTheBitsOfThePlainLoopHoweverItIsCut) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);
    const auto draw = [&](std::size_t most) { return std::uniform_int_distribution<std::size_t>(1, most)(random); };
    const std::size_t rows = draw(110);
    const std::size_t columns = draw(70);
    std::vector<kernels::Factors> terms(draw(3));
    for (kernels::Factors& term : terms) {
      const std::size_t depth = draw(9) - 1;
      term = {random_matrix(random, depth, rows), random_matrix(random, depth, columns),
              1.0 / static_cast<double>(draw(7))};
    }
    const std::size_t first = draw(rows) - 1;
    const Matrix out = Matrix::allocate(rows - first, columns, DType::float32);
    kernels::Product(terms, columns, DType::float32, false).compute(first, out);
    for (std::size_t at = 0; at < out.count(); ++at) {
      float sum = 0;
      for (const auto& [left, right, weight] : terms) {
        for (std::size_t k = 0; k < left.rows; ++k) {
          const volatile float product = left.as<float>()[k * rows + first + at / columns] *
                                         static_cast<float>(weight) * right.as<float>()[k * columns + at % columns];
          sum += product;
        }
      }
      ASSERT_EQ(out.as<float>()[at], sum) << "seed " << seed;
    }
  }
}

TEST(Product, SkippingZerosChangesNoBit) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    const std::size_t rows = 90 + seed;
    const std::size_t columns = 60 + 7 * seed;
    std::vector<kernels::Factors> terms = {
        {random_matrix(random, 15 * seed, rows), random_matrix(random, 15 * seed, columns), 0.3},
        {random_matrix(random, 5, rows), random_matrix(random, 5, columns), 0.7}};
    for (const kernels::Factors& term : terms) {
      for (float& value : term.left.as<float>()) value = value > 0.5 ? value : 0;
    }
    const kernels::Product product(terms, columns, DType::float32, true);
    const Matrix all = Matrix::allocate(rows, columns, DType::float32);
    const Matrix one = Matrix::allocate(1, columns, DType::float32);
    product.compute(0, all);
    for (std::size_t row = 0; row < rows; ++row) {
      product.compute(row, one);  // An odd number of rows takes the plain way.
      ASSERT_TRUE(std::ranges::equal(one.span(), all.slice(row, 1).span())) << "seed " << seed;
    }
  }
}

TEST(Codec, EightBitsAreWithinHalfAStepAndPassNaNOn) {
  std::mt19937 random(0);
  const Matrix values = random_matrix(random, 1, 528);
  values.as<float>()[520] = std::numeric_limits<float>::infinity();
  std::vector<float> coded(values.count());
  std::vector<float> back(values.count());
  auto* const bytes = reinterpret_cast<std::byte*>(coded.data());
  EXPECT_EQ(kernels::encoded_bytes(Compression::int8, values.count()), 540U);
  kernels::encode(Compression::int8, values.as<float>().data(), values.count(), bytes);
  kernels::decode(Compression::int8, bytes, values.count(), back.data());
  for (std::size_t i = 0; i < 512; ++i) ASSERT_NEAR(back[i], values.as<float>()[i], 4.0 / 254);
  EXPECT_TRUE(std::isnan(back[513]));
}

// Two wide layers, 64 rows on each of the hosts.
struct Mlp {
  Mlp(int hosts, double link_rate, double delay) {
    for (const double at : {0.0, 0.1}) {
      model.push_back({.name = cat(model.size()), .kind = plan::Weight::Kind::linear, .rows = 2048, .columns = 2048});
      profile.uses.push_back({.rows = 64.0 * hosts,
                              .calls = 1,
                              .input_at = at,
                              .gradient_at = 1 - 3 * at,
                              .feeds = at == 0 ? 1 : -1,
                              .passes_gradient_back = at > 0});
    }
    for (int host = 0; host < hosts; ++host)
      profile.machines.push_back({.host = host, .link_rate = link_rate, .delay = delay});
    profile.seconds = 0.045 * hosts;
    profile.batch = 64.0 * hosts;
  }
  [[nodiscard]] std::vector<Choice> choices() const {
    const auto placements = plan::choose(model, profile).placements;
    return {placements[0].choice, placements[1].choice};
  }
  [[nodiscard]] PlanSummary summary() const { return plan::summarise(model, plan::choose(model, profile), &profile); }

  plan::Model model;
  plan::Profile profile{.product_rate = 7e10, .update_rate = 1e9};
};

TEST(Planner, SendsFactorsOnASlowLinkAndSplitsOnlyWhereTheDelayIsShort) {
  Mlp job(2, 12.5e6, 1e-4);
  EXPECT_THAT(job.choices(), ElementsAre(Choice::factors, Choice::factors));
  EXPECT_NEAR(job.summary().bytes / (2 * 128 * 4096 * 4), 1, 0.05);
  job.profile.may_split = true;
  EXPECT_THAT(job.choices(), ElementsAre(Choice::columns, Choice::rows));
  for (plan::Machine& machine : job.profile.machines) machine.delay = 0.2;
  EXPECT_THAT(job.choices(), ElementsAre(Choice::factors, Choice::factors));
}

TEST(Planner, SendsGradientsWhereFactorsAreLargerOrWouldNotFit) {
  Mlp many_rows(2, 125e6, 1e-4);
  for (plan::Use& use : many_rows.profile.uses) use.rows *= 100;
  EXPECT_THAT(many_rows.choices(), testing::Each(testing::Le(Choice::mirrored)));
  Mlp tight(4, 12.5e6, 1e-4);
  tight.profile.machines[1].memory = 100e6;
  EXPECT_THAT(tight.choices(), testing::Not(testing::Each(Choice::factors)));
}

// Mirroring is the faster choice here, but it gives every worker the whole state and a whole inbox.
TEST(Planner, KeepsToOneProcessesMemoryAndToTheLimit) {
  Mlp job(2, 125e6, 1e-4);
  job.profile.may_factor = false;
  job.profile.seconds = 1;
  const auto lasting = [&](double activations, double limit) {
    for (plan::Machine& machine : job.profile.machines) {
      machine.other_memory = 20e6;
      machine.passes_memory = activations / 2;
      machine.memory = limit;
    }
    const plan::Plan chosen = plan::choose(job.model, job.profile);
    return plan::CostModel(job.model, job.profile, chosen.shares).lasting_memory(chosen)[0];
  };
  const double weights = 2 * job.model[0].bytes();
  EXPECT_GT(lasting(10 * weights, 1e18), 4 * weights);
  EXPECT_EQ(lasting(0, 1e18), 3.5 * weights);
  EXPECT_EQ(lasting(10 * weights, 20e6 + 9 * weights), 3.5 * weights);
}

TEST(Advice, NamesTheSmallestBatchThatPays) {
  Mlp job(2, 125e6, 1e-4);
  job.profile.may_factor = false;
  job.profile.rows = 128;
  const auto predict = [&](const plan::WhatIf& what_if) {
    const plan::Profile profile =
        plan::with_batch_size(job.profile, job.model, what_if.changes.batch_size.value_or(128));
    return plan::summarise(job.model, plan::choose(job.model, profile), &profile);
  };
  const auto gain = [&](double rows) {
    const PlanSummary summary = predict({.changes = {.batch_size = rows}});
    return summary.seconds_alone / summary.seconds;
  };
  EXPECT_THAT(job.summary().verdict(), HasSubstr("times as slow as one"));
  EXPECT_THAT(job.summary().verdict(), HasSubstr("Rank 1 does not pay"));
  double rows = 256;
  while (gain(rows) < 1.2) rows *= 2;
  EXPECT_GT(rows, 256);
  EXPECT_THAT(plan::advise(job.summary(), {}, {}, predict), HasSubstr(cat("With a global batch of ", rows, ", ")));
  job.profile.seconds = 100;
  EXPECT_EQ(plan::advise(job.summary(), {}, {}, predict), "");
}

TEST(PlanTable, GroupsLayersOfOneNameChoiceAndSize) {
  PlanSummary summary{.workers = 2, .link_rate = 125e6, .seconds = 0.1, .seconds_alone = 0.15};
  for (const int block : {0, 1, 2, 3, 5})
    summary.layers.push_back({cat("blocks.", block, ".up"), block == 3 ? "factors" : "gradient", 1e6, 1e-3, 2e6});
  summary.layers.push_back({"head", "gradient", 1e6, 1e-3, 2e6});
  const std::string table = summary.table();
  EXPECT_THAT(table, testing::StartsWith("2 workers at 1000 Mbit/s with 0.0 ms of delay should be 1.5 times as fast"));
  EXPECT_THAT(
      table, testing::ContainsRegex("\nblocks.\\{0-2,5\\}.up +gradient +4.0 MB +4.0 ms +8.0 MB\nblocks.3.up +factors"));
  EXPECT_THAT(table, HasSubstr("\nhead "));
}

// Each exchange is 0.5 MB. A worker's rows need 3.8 ms of arithmetic in a shard, and 2.8 ms to read it.
TEST(Planner, ExpectsNoWaitForAnExchangeThatEndsDuringTheWorkOnAShard) {
  const auto seconds = [](double exchange_seconds) {
    Mlp job(2, 64 * 2048 * 4 / exchange_seconds, 0);
    job.profile.update_rate = 2.5e8;
    job.profile.may_split = true;
    EXPECT_THAT(job.choices(), ElementsAre(Choice::columns, Choice::rows));
    return job.summary().seconds;
  };
  EXPECT_NEAR(seconds(6e-3), seconds(4e-3), 5e-4);
  EXPECT_GT(seconds(9e-3), seconds(4e-3) + 3e-3);
}

TEST(Planner, NamesTheHostThatSlowsTheJobDown) {
  Mlp job(3, 1250e6, 1e-4);
  job.profile.may_split = true;
  EXPECT_THAT(job.summary().slowing, testing::IsEmpty());
  job.profile.machines[1].link_rate = 1e6;
  const PlanSummary summary = job.summary();
  EXPECT_THAT(summary.slowing, ElementsAre(1));
  EXPECT_LT(summary.seconds_without, summary.seconds_alone);
}

TEST(Planner, NamesTheFirstHostOnlyIfItIsMuchSlower) {
  Mlp job(2, 1e6, 1e-4);
  job.profile.machines[0].speed = 0.7;
  EXPECT_THAT(job.summary().slowing, ElementsAre(1));
  job.profile.machines[0].speed = 0.2;
  EXPECT_THAT(job.summary().slowing, ElementsAre(0));
}

TEST(Planner, SharesFollowSpeedAsFarAsMemoryAllows) {
  const std::array speeds = {1.0, 0.5, 0.5};
  const auto near = [](double share) { return DoubleNear(share, 1e-9); };
  EXPECT_THAT(plan::shares_within(speeds, std::array{9.0, 9.0, 9.0}, 10),
              ElementsAre(near(0.5), near(0.25), near(0.25)));
  EXPECT_THAT(plan::shares_within(speeds, std::array{2.0, 9.0, 9.0}, 10), ElementsAre(near(0.2), near(0.4), near(0.4)));
}

TEST(Planner, ReadsLinkRatesAsPeopleWriteThem) {
  for (const char* text : {"1gbit", "1 Gbit/s", "1000Mbps", " 1e9 bit"})
    EXPECT_EQ(parse_link_rate(text), 125e6) << text;
  for (const char* text : {"", "fast", "1000", "125MB/s", "0gbit", "-1gbit"}) {
    EXPECT_THAT(error_of([&] { parse_link_rate(text); }), HasSubstr("no link rate"));
  }
}

TEST(Balance, IgnoresNoiseAndFollowsAChange) {
  std::mt19937 random(0);
  std::uniform_real_distribution noise(0.9e-3, 1.1e-3);
  plan::Balance balance;
  const std::array equal = {0.5, 0.5};
  for (int step = 0; step < 200; ++step) {
    ASSERT_FALSE(balance.observe({noise(random) * (step % 20 == 0 ? 50 : 1), noise(random)}, equal, 128)) << step;
  }
  std::vector<double> shares;
  for (int step = 0; step < 4 && shares.empty(); ++step)
    shares = balance.observe({1e-3, 3e-3}, equal, 128).value_or(shares);
  EXPECT_THAT(shares, ElementsAre(DoubleNear(0.75, 0.03), DoubleNear(0.25, 0.03)));
}

// With no framework, so that the sanitizers see the factor buffer and the split layers. The loss is the sum of the
// outputs.
class Layers : public testing::TestWithParam<Job> {};
INSTANTIATE_TEST_SUITE_P(, Layers, testing::ValuesIn(jobs({2, 3})));

void multiply(const Matrix& left, const Matrix& right, bool transposed, const Matrix& out) {
  for (std::size_t at = 0; at < out.count(); ++at) {
    float& sum = out.as<float>()[at] = 0;
    for (std::size_t k = 0, column = at % out.columns; k < left.columns; ++k) {
      sum += left.as<float>()[at / out.columns * left.columns + k] *
             right.as<float>()[transposed ? column * right.columns + k : k * right.columns + column];
    }
  }
}

TEST_P(Layers, EveryChoiceGivesTheSameWeights) {
  constexpr std::size_t kInputs = 37;
  constexpr std::size_t kOutputs = 101;
  run(GetParam(), [](const Group& group) {
    for (const char* choice : {"factors", "sliced-factors", "columns", "rows"}) {
      std::vector<float> ones(kInputs * kOutputs, 1);
      const auto strategy = make_strategy(group,
                                          {.parameters = {{.name = "w",
                                                           .shape = {kOutputs, kInputs},
                                                           .data = reinterpret_cast<std::byte*>(ones.data())}},
                                           .layers = {{"layer"}},
                                           .threads = 2},
                                          {.strategy = "hybrid", .layout = {{"layer", choice}}});
      strategy->set_rules({SGD{.lr = 1}});
      const Matrix input = Matrix::allocate(group.rank() + 1, kInputs, DType::float32);
      const Matrix gradient = Matrix::allocate(input.rows, kOutputs, DType::float32);
      for (std::size_t at = 0; at < input.count(); ++at) input.as<float>()[at] = static_cast<float>(at % kInputs);
      std::ranges::fill(gradient.as<float>(), 1);
      SplitLayers& split = strategy->split_layers();
      for (int step = 0; step < 2; ++step) {
        if (split.is_split(0)) {
          const auto [output, visit] = split.forward(0, input, {.trains = true}, multiply);
          EXPECT_EQ(output.as<float>()[0] == (kInputs - 1) * kInputs / 2.0, step == 0);
          EXPECT_EQ(split.backward(visit, gradient, true, true, false, multiply).count(), input.count());
        } else {
          strategy->whole_layers().leave_linear(0, strategy->whole_layers().enter_linear(0, input), gradient, false);
        }
        strategy->step();
        strategy->gradients().dropped(0);
      }
      split.gather(0);
      const auto* weights = reinterpret_cast<const float*>(strategy->arena().parameter(0).data);
      for (std::size_t at = 0; at < ones.size(); ++at) {
        ASSERT_NEAR(weights[at], 1 - static_cast<double>(at % kInputs * (group.size() + 1)), 1e-3) << choice;
      }
    }
  });
}

}  // namespace
}  // namespace covey::test
