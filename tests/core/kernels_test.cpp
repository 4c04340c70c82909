#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cmath>
#include <random>

#include "base/elements.h"
#include "kernels/reduce.h"
#include "kernels/update.h"

namespace covey::kernels {
namespace {

// Runs each test once for every instruction set that this CPU has.
class Kernels : public testing::TestWithParam<std::int64_t> {
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};
INSTANTIATE_TEST_SUITE_P(, Kernels, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()));

std::vector<float> noise(std::size_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

TEST_P(Kernels, ReductionsMatchAPlainLoopAtAnyLengthAndOffset) {
  for (std::size_t count = 0; count < 80; ++count) {
    for (const Op op : {Op::sum, Op::min, Op::max}) {
      auto into = noise(count + 2, 1);
      auto from = noise(count + 3, 2);
      auto expected = into;
      for (std::size_t i = 1; i <= count; ++i) {
        expected[i] = op == Op::sum   ? into[i] + from[i + 2]
                      : op == Op::min ? std::min(into[i], from[i + 2])
                                      : std::max(into[i], from[i + 2]);
      }
      reduce(DType::float32, op, into.data() + 1, from.data() + 3, count);
      ASSERT_EQ(into, expected);
    }
  }
}

TEST_P(Kernels, ANaNIsFoundAndPassedOnFromAnyPlace) {
  constexpr std::size_t kCount = 70;
  for (std::size_t place = 0; place < kCount; ++place) {
    auto spoiled = noise(kCount, 1);
    ASSERT_TRUE(all_finite(DType::float32, spoiled.data(), kCount));
    spoiled[place] = INFINITY;
    ASSERT_FALSE(all_finite(DType::float32, spoiled.data(), kCount));
    spoiled[place] = NAN;
    auto clean = noise(kCount, 2);
    reduce(DType::float32, Op::min, spoiled.data(), clean.data(), kCount);
    reduce(DType::float32, Op::max, clean.data(), spoiled.data(), kCount);
    ASSERT_TRUE(std::isnan(clean[place]));
  }
}

TEST_P(Kernels, EveryHalfSurvivesWideningAndTiesRoundToEven) {
  std::vector<std::uint16_t> all(1 << 16);
  for (std::size_t bits = 0; bits < all.size(); ++bits) all[bits] = static_cast<std::uint16_t>(bits);
  for (const auto& [dtype, digits] : {std::pair(DType::float16, 10), std::pair(DType::bfloat16, 7)}) {
    std::vector<float> wide(all.size());
    auto back = all;
    widen(dtype, all.data(), wide.data(), all.size());
    narrow(dtype, wide.data(), back.data(), all.size());
    for (const std::uint16_t bits : all) ASSERT_TRUE(back[bits] == bits || std::isnan(wide[bits])) << bits;

    const float step = std::ldexp(1.0F, -digits);
    std::vector<float> values = {1 + step / 2, 1 + 3 * step / 2, INFINITY, NAN};
    narrow(dtype, values.data(), back.data(), values.size());
    widen(dtype, back.data(), values.data(), values.size());
    EXPECT_EQ(values[0], 1);
    EXPECT_EQ(values[1], 1 + 2 * step);
    EXPECT_TRUE(std::isinf(values[2]) && std::isnan(values[3]));
  }
}

TEST_P(Kernels, TheFusedPassIsAdamWAsPublished) {
  constexpr std::size_t kCount = 48;
  struct alignas(kCacheLine) Line : std::array<float, kCount> {
    std::byte* bytes() { return reinterpret_cast<std::byte*>(data()); }
  };
  std::array<Line, 6> lines{};
  auto& [weights, replica, first, second, mean, square] = lines;
  const Rule rule = AdamW{.lr = 0.1, .weight_decay = 0.5};
  std::vector<std::array<double, 3>> plain(kCount);
  for (int step = 1; step <= 5; ++step) {
    std::ranges::copy(noise(kCount, step), first.begin());
    std::ranges::copy(noise(kCount, 100 + step), second.begin());
    const std::array terms = {Term{first.bytes(), 0.25}, Term{second.bytes(), 0.75}};
    const std::array replicas = {replica.bytes()};
    update(rule, {.count = kCount, .terms = terms}, {weights.bytes(), replicas, {mean.bytes(), square.bytes()}, step});
    for (std::size_t i = 0; i < kCount; ++i) {
      auto& [w, m, v] = plain[i];
      const double g = 0.25 * first[i] + 0.75 * second[i];
      m = 0.9 * m + 0.1 * g;
      v = 0.999 * v + 0.001 * g * g;
      w -= 0.1 * (0.5 * w + m / (1 - std::pow(0.9, step)) / (std::sqrt(v / (1 - std::pow(0.999, step))) + 1e-8));
      ASSERT_NEAR(weights[i], w, 1e-5);
      ASSERT_EQ(weights[i], replica[i]);
    }
  }
}

}  // namespace
}  // namespace covey::kernels
