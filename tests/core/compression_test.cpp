#include <hwy/targets.h>

#include <cmath>

#include "../toy.h"
#include "kernels/low_rank.h"
#include "kernels/product.h"
#include "ranks.h"

namespace covey::test {
namespace {

using testing::FloatNear;
using testing::Pointwise;

Matrix noise(std::size_t rows, std::size_t columns, std::uint64_t seed) {
  return kernels::noise(rows, columns, DType::float32, seed);
}

float& at(const Matrix& matrix, std::size_t row, std::size_t column) {
  return matrix.as<float>()[row * matrix.columns + column];
}

template <class Term>
float sum_of(std::size_t count, Term term) {
  double sum = 0;
  for (std::size_t index = 0; index < count; ++index) sum += term(index);
  return static_cast<float>(sum);
}

void check_passes(std::size_t rank) {
  constexpr std::size_t kRows = 19;
  constexpr std::size_t kColumns = 77;
  const Matrix matrix = noise(kRows, kColumns, 1);
  const Matrix original = noise(kRows, kColumns, 1);
  const Matrix left = noise(rank, kRows, 2);
  const Matrix right = noise(rank, kColumns, 3);
  const Matrix new_left = noise(rank, kRows, 4);
  const Matrix new_right = noise(rank, kColumns, 5);
  for (const auto& [first, count] : {std::pair<std::size_t, std::size_t>(0, 5), {5, kRows - 5}}) {
    kernels::add_rows(matrix.slice(first, count), original.slice(first, count), 0.5);
    kernels::subtract_low_rank(matrix.slice(first, count), first, left, right);
    kernels::project_rows(matrix.slice(first, count), first, right, 2, new_left);
  }
  kernels::project_columns(matrix, 0, 30, left, 3, new_right);
  kernels::project_columns(matrix, 30, kColumns - 30, left, 3, new_right);
  for (std::size_t place = 0; place < matrix.count(); ++place) {
    const std::size_t i = place / kColumns;
    const std::size_t j = place % kColumns;
    const std::size_t k = place % rank;
    ASSERT_NEAR(at(matrix, i, j),
                1.5 * at(original, i, j) - sum_of(rank, [&](auto n) { return at(left, n, i) * at(right, n, j); }),
                1e-5);
    ASSERT_NEAR(at(new_left, k, i), 2 * sum_of(kColumns, [&](auto n) { return at(matrix, i, n) * at(right, k, n); }),
                1e-3);
    ASSERT_NEAR(at(new_right, k, j), 3 * sum_of(kRows, [&](auto n) { return at(left, k, n) * at(matrix, n, j); }),
                1e-3);
  }
}

TEST(LowRank, EveryInstructionSetAgreesWithPlainLoops) {
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (const std::size_t rank : {1, 8, 13}) check_passes(rank);
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(LowRank, DependentRowsBecomeZerosAndTheRestOrthonormal) {
  const Matrix factor = noise(4, 37, 1);
  for (std::size_t column = 0; column < factor.columns; ++column)
    at(factor, 2, column) = 3 * at(factor, 0, column) - at(factor, 1, column);
  kernels::orthonormalise(factor);
  for (std::size_t pair = 0; pair < 16; ++pair) {
    const float dot = sum_of(factor.columns, [&](auto n) { return at(factor, pair / 4, n) * at(factor, pair % 4, n); });
    EXPECT_NEAR(dot, pair / 4 == pair % 4 && pair % 4 != 2 ? 1 : 0, 1e-6);
  }
}

// Rank 0's weights after some steps on a matrix and a vector.
std::vector<float> train(const Job& job, const TrainingOptions& options, std::size_t threads, int steps = 6) {
  std::vector<std::vector<float>> all(job.size);
  run(job, [&](const Group& group) {
    Toy toy(group, {{301, 503}, 17}, SGD{.lr = 0.1}, options, {.threads = threads});
    for (int step = 0; step < steps; ++step) {
      toy.backward([&](double weight, std::size_t i) { return weight - std::sin(i * i % 1009 + group.rank()); });
      toy.step();
    }
    while (toy.strategy->stand_in()) continue;
    all[group.rank()].assign(toy.weights(0).begin(), toy.weights(0).end());
  });
  for (const std::vector<float>& weights : all) EXPECT_TRUE(weights == all[0]);
  return all[0];
}

TEST(Threads, TheirNumberChangesNoBit) {
  for (const Compression compression : {Compression::none, Compression::int8, Compression::powersgd}) {
    const TrainingOptions options{.strategy = "allreduce", .clip_norm = 100, .compression = compression};
    EXPECT_TRUE(train({3, Spread::pairs}, options, 1, 3) == train({3, Spread::pairs}, options, 3, 3));
  }
  const TrainingOptions reducing{.strategy = "reduction-server", .servers = "beside"};
  EXPECT_TRUE(train({2}, reducing, 1, 2) == train({2}, reducing, 3, 2));
}

TEST(LocalSgd, CompressedRoundsStayCloseToExactOnes) {
  TrainingOptions options{.strategy = "local-sgd", .local_steps = 2, .fragments = 2};
  const std::vector<float> exact = train({3, Spread::pairs}, options, 1, 9);
  for (const Compression compression : {Compression::bfloat16, Compression::int8}) {
    options.compression = compression;
    const std::vector<float> lossy = train({3, Spread::pairs}, options, 1, 9);
    EXPECT_FALSE(lossy == exact);
    EXPECT_THAT(lossy, Pointwise(FloatNear(4e-3F), exact));
  }
}

}  // namespace
}  // namespace covey::test
