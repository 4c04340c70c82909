#include "base/parallel.h"

#include <gmock/gmock.h>

#include <atomic>
#include <barrier>
#include <set>

#include "base/text.h"

namespace covey {
namespace {

TEST(Pool, EveryIndexIsVisitedOnceWhileOtherThreadsUseThePoolToo) {
  const auto use_pool = [] {
    for (std::size_t count = 0; count < 200; ++count) {
      std::vector<int> visits(count);
      std::array<std::atomic<int>, 3> users{};
      in_parallel(users.size(), count, [&](std::size_t thread, std::size_t index) {
        EXPECT_EQ(++users.at(thread), 1);
        ++visits[index];
        --users.at(thread);
      });
      EXPECT_THAT(visits, testing::Each(1));
    }
  };
  const std::jthread other(use_pool);
  use_pool();
}

TEST(Pool, ItsThreadsRunAtOnceAndAreKept) {
  std::set<pid_t> threads;
  for (int call = 0; call < 50; ++call) {
    std::barrier together(2);
    std::array<pid_t, 2> ids{};
    in_parallel(2, 2, [&](std::size_t thread, std::size_t) { together.arrive_and_wait(), ids.at(thread) = gettid(); });
    threads.insert(ids.begin(), ids.end());
  }
  EXPECT_LT(threads.size(), 10);
}

TEST(Pool, AnExceptionReachesTheCaller) {
  const auto body = [](std::size_t, std::size_t index) {
    if (index == 70) fail("seventy");
  };
  EXPECT_THAT([&] { in_parallel(3, 100, body); }, testing::ThrowsMessage<Error>("seventy"));
}

}  // namespace
}  // namespace covey
