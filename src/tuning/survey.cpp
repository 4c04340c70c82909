#include "tuning/survey.h"

#include <numeric>

#include "base/control_groups.h"
#include "base/parallel.h"
#include "group/communicator.h"
#include "kernels/product.h"
#include "net/doors.h"
#include "net/memory_pools.h"
#include "plan/plan.h"

namespace covey::survey {
namespace {

// Collective. Workers on one host may share a container or have one each, so they compare their memory pools.
double own_memory(const Group& group, double held = 0) {
  constexpr std::size_t kMaxPools = 16;
  const std::vector<net::MemoryPool> pools = net::memory_pools();
  std::array<std::uint64_t, kMaxPools> own{};
  for (std::size_t index = 0; index < std::min(pools.size(), kMaxPools); ++index) own[index] = pools[index].id;
  std::vector<std::uint64_t> all(kMaxPools * group.size());
  group.all_gather(std::as_bytes(std::span(own)), std::as_writable_bytes(std::span(all)));
  return net::share_of_memory(pools, all, held);
}

// The ranks, usually two, all send to each other at once, as they do in a step. Returns the rate and the delay.
std::pair<double, double> measure_link(const Group& ends) {
  const auto timed = [&](Op over_ends, auto call) {
    const auto began = Clock::now();
    call();
    std::array seconds = {seconds_since(began)};
    ends.all_reduce(seconds, over_ends);
    return seconds[0];
  };
  ends.barrier();
  std::array<double, 5> delays{};
  for (double& delay : delays) {
    delay = timed(Op::mean, [&] { ends.barrier(), ends.barrier(); }) / 2;
  }
  std::ranges::sort(delays);
  const double delay = delays[delays.size() / 2];

  // Doubling lets TCP open its window, and uses up whatever burst a shaper allows.
  constexpr std::size_t kMaxBytes = 8 * kMiB;
  const auto others = static_cast<std::size_t>(ends.size() - 1);
  const std::size_t most = kMaxBytes / others * ends.size();
  std::vector<std::byte> both(others == 1 ? most : 2 * most);
  const auto swap = [&](std::size_t bytes) {
    const auto all = std::span(both).first(bytes / others * ends.size());
    // A link may be slow in one direction only, and a step then waits for that one.
    return timed(Op::max, [&] {
      others == 1 ? ends.all_gather(all.subspan(ends.rank() * bytes, bytes), all)
                  : ends.all_to_all(std::span(both).last(all.size()), all);
    });
  };
  const double long_enough = std::max(others == 1 ? 0.03 : 0.2, 12 * delay);  // Several flows take longer to settle.
  for (std::size_t bytes = 64 * kKiB;; bytes *= 2) {
    if (swap(bytes) < long_enough && bytes < kMaxBytes) continue;
    // That swap may still have had some of the burst, so two more are timed.
    const double seconds = std::min({swap(bytes), swap(bytes)});
    // If those were quick, it was a stall that made it long, and this size tells nothing.
    if (seconds > long_enough / 2 || bytes == kMaxBytes)
      return {static_cast<double>(bytes) / std::max(seconds - delay, seconds / 2), delay};
  }
}

}  // namespace

double product_rate(std::size_t threads, double seconds, bool best) {
  constexpr std::size_t kDepth = 128;
  constexpr std::size_t kColumns = 1024;
  const std::size_t pieces = 4 * threads;
  const Matrix out = Matrix::allocate(threads * kernels::kProductRows, kColumns, DType::float32);
  const kernels::Product product({{kernels::noise(kDepth, kernels::kProductRows, DType::float32, 1),
                                   kernels::noise(kDepth, kColumns, DType::float32, 2)}},
                                 kColumns, DType::float32, true);
  std::vector<double> times;
  for (const Deadline end(seconds); times.size() < 2 || !end.passed();) {
    const auto began = Clock::now();
    in_parallel(threads, pieces, [&](std::size_t thread, std::size_t) {
      product.compute(0, out.slice(thread * kernels::kProductRows, kernels::kProductRows));
    });
    times.push_back(seconds_since(began));
  }
  const double time = best ? std::ranges::min(times)
                           : std::accumulate(times.begin(), times.end(), 0.0) / static_cast<double>(times.size());
  return static_cast<double>(2 * pieces * kernels::kProductRows * kColumns * kDepth) / time;
}

plan::Machine measure_machine(const Group& group, double held) {
  const Communicator& communicator = *group.communicator();
  const auto& islands = communicator.topology().islands;
  std::vector<int> leaders;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (std::ranges::find(islands, islands[rank]) - islands.begin() == rank) leaders.push_back(rank);
  }
  // Each host's first rank measures its links to the hosts before and after it. A slow link slows both of its host's
  // pairs, so the better of the two is the host's own.
  const int hosts = static_cast<int>(leaders.size());
  std::array<double, 2> own = {0, 1e9};
  for (const int parity : {0, 1}) {
    for (int edge = parity; edge < (hosts > 2 ? hosts : hosts - 1); edge += 2) {
      const std::vector ends = {leaders[edge], leaders[(edge + 1) % hosts]};
      if (std::ranges::count(ends, group.rank()) == 0) continue;
      const auto [rate, delay] = measure_link(group.subgroup(ends));
      own = {std::max(own[0], rate), std::min(own[1], delay)};
    }
  }
  // A relay's own link also carries what it passes on, which shows only when all hosts send at once.
  std::array<std::uint8_t, 1> any_relay = {net::uses_relay()};
  if (hosts > 2) group.all_reduce(any_relay, Op::max);
  if (hosts > 2 && any_relay[0] != 0 && std::ranges::count(leaders, group.rank()) > 0) {
    const auto [rate, delay] = measure_link(group.subgroup(leaders));
    if (net::uses_relay()) own = {std::min(own[0], rate), std::max(own[1], delay)};
  }
  std::vector<double> all(2 * group.size());
  group.all_gather(own, all);
  const auto leader = std::ranges::find(islands, islands[group.rank()]) - islands.begin();
  return {.host = islands[group.rank()],
          .memory = own_memory(group, held),
          .link_rate = all[2 * leader],
          .delay = hosts > 1 ? all[2 * leader + 1] : 0};
}

double memory_to_spare(double memory) {
  const double used = net::Residence::now().anonymous;
  for (const auto& limit : control_groups::memory_limits()) memory = std::min(memory, limit.bytes - used);
  return std::max(memory, 1.0);
}

void measure_again_if_wrong(const Group& group, std::span<plan::Machine> machines, double predicted, double measured) {
  constexpr double kTolerance = 1.5;
  // Another processor might round the prediction differently, so rank 0 decides.
  std::array<std::uint8_t, 1> is_wrong = {measured > kTolerance * predicted || predicted > kTolerance * measured};
  group.broadcast(is_wrong);
  if (is_wrong[0] == 0) return;
  const std::vector<plan::Machine> fresh = one_from_each(group, measure_machine(group));
  for (std::size_t rank = 0; rank < machines.size(); ++rank) {
    machines[rank].link_rate = fresh[rank].link_rate;
    machines[rank].delay = fresh[rank].delay;
  }
}

void make_relative(std::span<double> speeds) {
  constexpr double kNearlyAsFast = 0.8;
  const double fastest = std::ranges::max(speeds);
  for (double& speed : speeds) speed = speed <= 0 || speed > kNearlyAsFast * fastest ? 1 : speed / fastest;
}

std::vector<double> shares_for_split_layers(const Group& group, std::size_t threads, double bytes) {
  const Communicator& communicator = *group.communicator();
  // A shard has two slots of optimizer state beside it, and half of the memory is left for all else.
  constexpr double kTimesItsSize = 6;
  const bool spans_hosts = communicator.topology().island_count() > 1;
  std::array speed = {spans_hosts ? product_rate(threads, 0.1, false) : 1};
  std::array memory = {own_memory(group) / kTimesItsSize};
  std::vector<double> speeds(group.size());
  std::vector<double> memories(group.size());
  group.all_gather(speed, speeds);
  group.all_gather(memory, memories);
  make_relative(speeds);
  std::vector<double> shares = plan::shares_within(speeds, memories, bytes);
  group.broadcast(shares);
  return shares;
}

}  // namespace covey::survey
