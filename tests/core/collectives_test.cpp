#include <numeric>
#include <random>

#include "base/bytes.h"
#include "base/elements.h"
#include "kernels/reduce.h"
#include "ranks.h"

namespace covey::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

// Empty, fewer than the ranks, a tail after whole vectors, and several segments with a short last one.
constexpr std::array<std::size_t, 5> kCounts = {0, 1, 3, 1031, 150'001};

// Small whole numbers, which every type adds exactly in any order.
template <class T>
std::vector<T> values_of(int rank, std::size_t count) {
  std::vector<T> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = static_cast<T>(mix(rank, i) % 16);
  return values;
}

template <class T>
std::vector<T> reduced(int size, std::size_t count, Op op) {
  std::vector<T> result = values_of<T>(0, count);
  for (int rank = 1; rank < size; ++rank) {
    std::ranges::transform(result, values_of<T>(rank, count), result.begin(), [&](T left, T right) {
      return op == Op::min   ? std::min(left, right)
             : op == Op::max ? std::max(left, right)
                             : static_cast<T>(left + right);
    });
  }
  for (T& value : result) value = op == Op::mean ? static_cast<T>(value / static_cast<T>(size)) : value;
  return result;
}

template <class T>
std::vector<T> block(const std::vector<T>& whole, int index, std::size_t count) {
  const auto part = std::span(whole).subspan(index * count, count);
  return {part.begin(), part.end()};
}

class Collectives : public testing::TestWithParam<Job> {};
INSTANTIATE_TEST_SUITE_P(, Collectives, testing::ValuesIn(jobs({1, 2, 4, 7})));

TEST_P(Collectives, EveryAlgorithmSumsEveryLength) {
  for (const auto algorithm : {Algorithm::automatic, Algorithm::ring, Algorithm::doubling, Algorithm::two_level}) {
    run({GetParam().size, GetParam().spread, algorithm}, [](const Group& group) {
      for (const std::size_t count : kCounts) {
        auto values = values_of<float>(group.rank(), count);
        group.all_reduce(values);
        EXPECT_TRUE(values == reduced<float>(group.size(), count, Op::sum)) << count;
      }
    });
  }
}

TEST_P(Collectives, EveryTypeAndOperation) {
  constexpr std::size_t kCount = 4099;
  run(GetParam(), [](const Group& group) {
    for (int type = 0; type <= static_cast<int>(DType::uint64); ++type) {
      const auto dtype = static_cast<DType>(type);
      for (const Op op : {Op::sum, Op::mean, Op::min, Op::max}) {
        if (op == Op::mean && !is_float(dtype)) continue;
        if (is_half(dtype)) {
          std::vector<std::uint16_t> halves(kCount);
          std::vector<std::uint16_t> expected(kCount);
          kernels::narrow(dtype, values_of<float>(group.rank(), kCount).data(), halves.data(), kCount);
          kernels::narrow(dtype, reduced<float>(group.size(), kCount, op).data(), expected.data(), kCount);
          group.all_reduce({halves.data(), kCount, dtype}, op);
          EXPECT_TRUE(halves == expected) << name_of(dtype) << " " << name_of(op);
          continue;
        }
        visit_native(dtype, [&]<class T>(T) {
          auto values = values_of<T>(group.rank(), kCount);
          group.all_reduce(values, op);
          EXPECT_TRUE(values == reduced<T>(group.size(), kCount, op)) << name_of(dtype) << " " << name_of(op);
        });
      }
    }
  });
}

TEST_P(Collectives, RoundingIsTheSameOnEveryRank) {
  run(GetParam(), [](const Group& group) {
    std::mt19937 random(group.rank());
    for (const std::size_t count : kCounts) {
      std::vector<float> values(count);
      std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random); });
      group.all_reduce(values, Op::mean);
      auto first = values;
      group.broadcast(first);
      EXPECT_TRUE(values == first);
    }
  });
}

TEST_P(Collectives, BlockCallsPutEachBlockInItsPlace) {
  run(GetParam(), [](const Group& group) {
    const int size = group.size();
    for (const std::size_t count : {0, 5, 33'001}) {
      const auto input = values_of<std::int32_t>(group.rank(), size * count);
      std::vector<std::int32_t> part(count);
      group.reduce_scatter(input, part);
      const auto sum = reduced<std::int32_t>(size, input.size(), Op::sum);
      EXPECT_TRUE(part == block(sum, group.rank(), count));
      std::vector<std::int32_t> whole(input.size());
      group.all_gather(part, whole);
      EXPECT_TRUE(whole == sum);
      group.all_to_all(input, whole);
      for (int rank = 0; rank < size; ++rank) {
        EXPECT_TRUE(block(whole, rank, count) ==
                    block(values_of<std::int32_t>(rank, input.size()), group.rank(), count));
      }
      EXPECT_TRUE(input == values_of<std::int32_t>(group.rank(), input.size()));
    }
  });
}

TEST_P(Collectives, BroadcastFromAnyRoot) {
  run(GetParam(), [](const Group& group) {
    for (const int root : {0, group.size() / 2, group.size() - 1}) {
      for (const std::size_t count : kCounts) {
        auto values = values_of<std::int16_t>(group.rank(), count);
        group.broadcast(values, root);
        EXPECT_TRUE(values == values_of<std::int16_t>(root, count));
      }
    }
  });
}

TEST_P(Collectives, NobodyLeavesABarrierBeforeAllHaveCome) {
  std::atomic<int> arrived = 0;
  run(GetParam(), [&](const Group& group) {
    for (int round = 1; round <= 20; ++round) {
      ++arrived;
      group.barrier();
      EXPECT_GE(arrived, round * group.size());
    }
  });
}

TEST_P(Collectives, BackgroundCallsFinishWithNobodyWaitingAndInAnyOrder) {
  run(GetParam(), [](const Group& group) {
    std::vector<std::vector<double>> buffers;
    std::vector<Work> calls;
    buffers.reserve(kCounts.size());
    calls.reserve(kCounts.size());
    for (const std::size_t count : kCounts)
      calls.push_back(group.all_reduce_async(buffers.emplace_back(values_of<double>(group.rank(), count))));
    while (group.rank() == 0 && !calls.back().done()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (group.rank() % 2 == 1) std::ranges::reverse(calls);
    for (Work& call : calls) call.wait();
    for (const auto& values : buffers) EXPECT_TRUE(values == reduced<double>(group.size(), values.size(), Op::sum));
  });
}

TEST_P(Collectives, SubgroupsReduceAmongThemselves) {
  run(GetParam(), [](const Group& group) {
    const Group half = group.split(group.rank() % 2);
    EXPECT_EQ(half.rank(), group.rank() / 2);
    std::array ranks = {group.rank()};
    half.all_reduce(ranks);
    EXPECT_EQ(ranks[0], half.size() * (half.size() - 1 + group.rank() % 2));

    std::vector<int> reversed(group.size());
    std::iota(reversed.rbegin(), reversed.rend(), 0);
    ranks = {group.rank()};
    group.subgroup(reversed).broadcast(ranks);
    EXPECT_EQ(ranks[0], group.size() - 1);
  });
}

class Peers : public testing::TestWithParam<Job> {};
INSTANTIATE_TEST_SUITE_P(, Peers, testing::ValuesIn(jobs({2, 3})));

TEST_P(Peers, AllMaySendBeforeAnyReceivesAndTagsMayCross) {
  run(GetParam(), [](const Group& group) {
    const int before = (group.rank() + group.size() - 1) % group.size();
    constexpr std::size_t kMoreThanALinkHolds = 3'000'000;
    for (const int tag : {1, 2}) {
      const auto values = values_of<float>(group.rank() * 10 + tag, kMoreThanALinkHolds / tag / tag);
      group.send(values, (group.rank() + 1) % group.size(), tag);
    }
    for (const int tag : {2, 1}) {
      std::vector<float> values(kMoreThanALinkHolds / tag / tag);
      group.receive(values, before, tag);
      EXPECT_TRUE(values == values_of<float>(before * 10 + tag, values.size()));
    }
  });
}

TEST_P(Peers, DifferentLengthsAreAnErrorOnAllRanks) {
  for (const std::size_t other : {200, 2'000'000}) {
    const auto errors = errors_of(GetParam(), [&](const Group& group) {
      std::vector<float> values(group.rank() == 0 ? 100 : other);
      group.all_reduce(values);
    });
    EXPECT_THAT(errors, Each(AllOf(HasSubstr("100 float32"), HasSubstr(cat(other, " float32")))));
  }
}

TEST_P(Peers, DifferentTypesAreAnErrorOnAllRanks) {
  const auto errors = errors_of(GetParam(), [](const Group& group) {
    std::vector<float> values(100);
    group.all_reduce({values.data(), values.size(), group.rank() == 0 ? DType::float32 : DType::bfloat16});
  });
  EXPECT_THAT(errors, Each(AllOf(HasSubstr("float32"), HasSubstr("bfloat16"))));
}

TEST_P(Peers, DifferentCallsAreAnErrorOnAllRanks) {
  for (const int root : {0, 1}) {
    const auto errors = errors_of(GetParam(), [&](const Group& group) {
      std::vector<float> values(100);
      group.rank() == 0 ? group.broadcast(values, root) : group.all_reduce(values);
    });
    EXPECT_THAT(errors, Each(AllOf(HasSubstr("broadcast"), HasSubstr("all_reduce")))) << root;
  }
}

TEST_P(Peers, RanksThatAllWaitForEachOthersBroadcastFindOut) {
  const auto errors = errors_of(GetParam(), [](const Group& group) {
    std::vector<float> values(100);
    group.broadcast(values, (group.rank() + 1) % group.size());
  });
  EXPECT_THAT(errors, Each(HasSubstr("ranks disagree")));
}

TEST_P(Peers, AnAbortEndsEveryWaitWithItsReason) {
  const auto errors = errors_of(GetParam(), [](const Group& group) {
    if (group.rank() == 1) group.abort("the disk is full");
    group.barrier();
  });
  EXPECT_THAT(errors, Each(AllOf(HasSubstr("rank 1 (host"), HasSubstr("the disk is full"), HasSubstr("barrier"))));
}

TEST_P(Peers, ARankThatLeftIsNamed) {
  const auto errors = errors_of(GetParam(), [](const Group& group) {
    if (group.rank() != 1) group.barrier();
  });
  EXPECT_THAT(errors[0], testing::ContainsRegex("rank 1 \\(host.\\) has left"));
}

TEST(Arguments, BadOnesAreRefusedAndTheGroupStaysUsable) {
  run({.size = 2}, [](const Group& group) {
    std::vector<int> three(3);
    std::vector<int> four(4);
    EXPECT_THAT(error_of([&] { group.all_reduce(three, Op::mean); }), HasSubstr("mean needs a floating-point type"));
    EXPECT_THAT(error_of([&] { group.all_gather(three, four); }), HasSubstr("must have 6"));
    EXPECT_THAT(error_of([&] { group.all_to_all(four, four); }), HasSubstr("overlap"));
    EXPECT_THAT(error_of([&] { group.broadcast(three, 2); }), HasSubstr("ranks 0 to 1"));
    EXPECT_THAT(error_of([&] { group.send(three, group.rank()); }), HasSubstr("itself"));
    EXPECT_THAT(error_of([&] { static_cast<void>(group.subgroup({0, 0, 1})); }), HasSubstr("each rank once"));
    group.barrier();
  });
}

}  // namespace
}  // namespace covey::test
