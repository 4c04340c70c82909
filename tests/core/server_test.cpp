#include "server/server.h"

#include <cmath>
#include <numeric>
#include <random>

#include "base/bytes.h"
#include "covey/privacy.h"
#include "net/handshake.h"
#include "ranks.h"
#include "server/noise.h"
#include "server/window.h"

namespace covey::server {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

TEST(Chunks, SharesDifferByUnderOnePercentWhenOneTensorIsNineTenthsOfTheModel) {
  for (const std::size_t total : {400'000U, 23'000'000U}) {
    for (const int servers : {2, 3, 4, 7}) {
      const std::vector<Extent> tensors = {
          {.bytes = total / 20}, {.bytes = total / 10 * 9, .row_bytes = 40}, {.bytes = total / 20}};
      const Chunks chunks(tensors, servers);
      std::vector<double> shares(servers);
      for (std::size_t end = 0; const Chunk& chunk : chunks.all) {
        ASSERT_EQ(std::exchange(end, end + chunk.bytes), chunk.offset);
        shares[chunk.server] += static_cast<double>(chunk.filled);
      }
      EXPECT_EQ(std::accumulate(shares.begin(), shares.end(), 0.0), total);
      EXPECT_LT(std::ranges::max(shares) / std::ranges::min(shares), 1.01) << total << " on " << servers;
    }
  }
}

// The values are those of Opacus's own tests.
TEST(Privacy, EpsilonIsOpacuss) {
  EXPECT_NEAR(privacy_epsilon(0.04, 1.5, 2250, 1e-5), 7.32911117143, 1e-8);
  EXPECT_NEAR(privacy_epsilon(0.04, 1.4160, 2250, 1e-5), 8, 0.011);
  EXPECT_NEAR(privacy_epsilon(0.04, 1.3562, 2000, 1e-5), 8, 0.011);
  EXPECT_NEAR(privacy_epsilon(1, 3, 10, 1e-5), privacy_epsilon(1 - 1e-9, 3, 10, 1e-5), 1e-6);
}

TEST(Privacy, NoiseIsNormalAndNeverRepeats) {
  const Chunk chunk{.bytes = kMaxChunkBytes, .filled = kMaxChunkBytes - 4};
  const Matrix noise = secure_noise(chunk);
  std::array<double, 3> moments{};
  for (const double value : noise.as<float>())
    moments = {moments[0] + value, moments[1] + value * value, moments[2] + std::pow(value, 4)};
  const auto count = static_cast<double>(noise.count());
  EXPECT_NEAR(moments[0] / count, 0, 0.06);
  EXPECT_NEAR(moments[1] / count, 1, 0.08);
  EXPECT_NEAR(moments[2] / count, 3, 0.6);
  EXPECT_EQ(noise.as<float>().back(), 0);
  EXPECT_NE(as_text(noise.span()), as_text(secure_noise(chunk).span()));
}

TEST(Gate, PrivateRoundsDrawEachClientByItselfAndCountEmptyOnes) {
  const Spec spec{.seats = 4, .waiting = {.kind = Waiting::Kind::sampled, .fraction = 0.25}, .privacy = {1, 2, 1e-5}};
  const auto accountant = std::make_shared<Accountant>(0.25, spec.privacy);
  std::array<int, 5> by_size{};
  const auto gate = Gate::make(spec, accountant, [&] { ++by_size[0]; });
  for (int seat = 0; seat < 4; ++seat) gate->on(seat, Signal::ready, 0, 0);
  while (std::accumulate(by_size.begin(), by_size.end(), 0) < 2000) {
    for (const Verdict& verdict : gate->decide(0)) {
      if (!verdict.members.empty() && verdict.members[0] == verdict.seat) ++by_size[verdict.members.size()];
      gate->on(verdict.seat, verdict.members.empty() ? Signal::arrive : Signal::ready, verdict.round, 0);
    }
  }
  EXPECT_NEAR(by_size[0], 2000 * std::pow(0.75, 4), 150);
  EXPECT_NEAR(by_size[2], 2000 * 6 * std::pow(0.25 * 0.75, 2), 130);
  EXPECT_NEAR(accountant->epsilon(), privacy_epsilon(0.25, 2, 2000, 1e-5), 1e-6);
}

TEST(Gate, ARoundGoesOnWithoutAClientThatMissesItsDeadline) {
  const auto gate = Gate::make({.seats = 2, .waiting = {.kind = Waiting::Kind::sampled, .round_seconds = 5}});
  for (const int seat : {0, 1}) gate->on(seat, Signal::ready, 0, 0);
  EXPECT_EQ(gate->decide(0).size(), 2);
  gate->on(0, Signal::arrive, 0, 1);
  EXPECT_THAT(gate->decide(4), IsEmpty());
  EXPECT_THAT(gate->awaited(), ElementsAre(1));
  EXPECT_THAT(gate->decide(6).at(0).members, ElementsAre(0));
  gate->on(1, Signal::arrive, 0, 7);
  EXPECT_EQ(gate->decide(7).at(0).outcome, Verdict::Outcome::late);
}

// A link that sends one chunk after another, with a delay of 20 ms.
TEST(Window, FillsALinkWithoutAQueueAndFollowsItsRate) {
  Window window;
  std::deque<std::pair<double, double>> under_way;
  double now = 0;
  double free_at = 0;
  for (const double rate : {1e8, 1e7, 1e8}) {
    double bytes = 0;
    double longest = 0;
    for (const double began = now; now < began + 4; under_way.pop_front()) {
      for (; window.has_room(); window.sent(kMaxChunkBytes)) {
        free_at = std::max(free_at, now) + kMaxChunkBytes / rate;
        under_way.emplace_back(now, free_at + 0.02);
      }
      now = under_way.front().second;
      window.answered(kMaxChunkBytes, now - under_way.front().first);
      if (now < began + 3) continue;
      bytes += kMaxChunkBytes;
      longest = std::max(longest, now - under_way.front().first);
    }
    EXPECT_GT(bytes, 0.9 * rate);
    EXPECT_LT(longest, 0.15);
  }
}

// Speaks to a server with no client's good manners.
class RawWorker {
 public:
  RawWorker(const Server& server, const Spec& spec, int seat)
      : channel_(net::dial(Server::local_address(server.port()), {}, {.purpose = net::Purpose::server}, Deadline(30))) {
    send(make_message(Kind::open, {.id = 1, .number = seat})
             .with_text(Writer().put_text("raw").bytes() + spec.encode()));
  }

  void send(const Message& message) { channel_.send(message); }

  std::string next_error() {
    while (!channel_.ended()) {
      net::Channel::attend(std::array{&channel_}, waker_, 30);
      while (const auto message = channel_.receive()) {
        if (kind_of(*message) == Kind::error) return std::string(message->text());
      }
    }
    return "closed";
  }

 private:
  net::Channel channel_;
  net::Waker waker_;
};

TEST(Server, KeepsNoMoreThanAWindowOfAWorkerThatRunsAheadOfASlowOne) {
  const Server server({});
  const Spec spec{.seats = 2, .duty = Duty::reduce, .tensors = {{.bytes = 4 * kMaxWindowBytes}}};
  RawWorker fast(server, spec, 0);
  fast.send(make_message(Kind::members).with_text(encode_seats(std::array{0, 1})));
  for (std::uint32_t chunk = 0; chunk < 2 * kMaxWindowBytes / kMaxChunkBytes; ++chunk)
    fast.send(make_message(Kind::push, {.form = 2, .chunk = chunk, .id = 2, .weight = 1}));
  EXPECT_THAT(fast.next_error(), HasSubstr("raw sent more than 16777216 bytes of pushes at once"));
}

TEST(Server, OutlivesRandomRequests) {
  const Server server({});
  std::mt19937 random(1);
  for (std::uint64_t id = 0; id < 100; ++id) {
    RawWorker worker(server,
                     {.id = id, .duty = static_cast<Duty>(id % 3), .tensors = {{.bytes = 256, .row_bytes = 16}}}, 0);
    for (int count = 0; count < 4; ++count) {
      const Message::Head head{.form = static_cast<std::uint8_t>(random() % 4),
                               .slot = static_cast<std::uint16_t>(random() % 2 * 16 + random() % 4),
                               .chunk = random() % 8 == 0 ? 1U : 0U,
                               .id = 2,
                               .number = static_cast<std::int64_t>(random() % 4) - 2,
                               .weight = 1};
      worker.send(make_message(static_cast<Kind>(2 + random() % 8), head)
                      .with_text(std::string(random() % 2 * (random() % 300), 1)));
    }
    worker.send(make_message(Kind::answer));
    EXPECT_THAT(worker.next_error(), HasSubstr("raw sent "));
  }
  EXPECT_THAT(RawWorker(server, {.tensors = {{.bytes = ~0UL}}}, 0).next_error(), HasSubstr("past the limits"));
}

}  // namespace
}  // namespace covey::server
