#include "group/schedules.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <set>

namespace covey::schedules {
namespace {

class Builder {
 public:
  explicit Builder(int parts = 1) { schedule_.parts = parts; }

  Builder& round() {
    if (schedule_.rounds.empty() || !schedule_.rounds.back().empty()) schedule_.rounds.emplace_back();
    return *this;
  }
  Builder& send(int to, int part = 0, Place place = Place::output) {
    return add({Action::send, to, place, part, sent_[to]++});
  }
  Builder& receive(int from, int part = 0, Place place = Place::output) {
    return add({Action::receive, from, place, part, received_[from]++});
  }
  Builder& reduce(int from, int part = 0) {
    return add({Action::reduce, from, Place::output, part, received_[from]++});
  }
  Builder& copy(int input_part, int output_part) {
    return add({Action::copy, input_part, Place::output, output_part, 0});
  }
  Schedule finish() { return std::move(schedule_); }

 private:
  Builder& add(const Step& step) {
    schedule_.rounds.back().push_back(step);
    return *this;
  }

  Schedule schedule_;
  std::map<int, int> sent_;
  std::map<int, int> received_;
};

// A ring of ranks, as one of them sees it.
struct Circle {
  Circle(std::vector<int> members, int own)
      : ranks(std::move(members)),
        size(static_cast<int>(ranks.size())),
        position(static_cast<int>(std::ranges::find(ranks, own) - ranks.begin())) {}

  [[nodiscard]] int position_at(int distance) const { return ((position + distance) % size + size) % size; }
  [[nodiscard]] int rank_at(int distance) const { return ranks[position_at(distance)]; }

  std::vector<int> ranks;
  int size;
  int position;
};

// Neighbours share an island wherever they can, so a ring leaves each host only once.
Circle everyone(const Topology& topology) {
  std::vector<int> ranks(topology.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return topology.islands[rank]; });
  return {ranks, topology.rank};
}

Circle everyone_from(const Topology& topology, int root) {
  std::vector<int> ranks = everyone(topology).ranks;
  std::ranges::rotate(ranks, std::ranges::find(ranks, root));
  return {ranks, topology.rank};
}

// Ring all-reduce: each part goes round once to collect its sum, and once more to distribute it.
void add_ring(Builder& builder, const Circle& circle) {
  for (int hop = 0; hop < 2 * (circle.size - 1); ++hop) {
    builder.round().send(circle.rank_at(1), circle.position_at(-hop));
    if (hop < circle.size - 1) {
      builder.reduce(circle.rank_at(-1), circle.position_at(-hop - 1));
    } else {
      builder.receive(circle.rank_at(-1), circle.position_at(-hop - 1));
    }
  }
}

// Partners at distances 1, 2, 4, ... swap all they have. The *core* is the largest power of two that fits; a rank
// beyond it hands its values to one inside and gets the result back.
void add_doubling(Builder& builder, const Circle& circle) {
  const int core = static_cast<int>(std::bit_floor(static_cast<unsigned>(circle.size)));
  if (circle.position >= core) {
    builder.round().send(circle.rank_at(-core)).round().receive(circle.rank_at(-core));
    return;
  }
  const bool has_extra = circle.position + core < circle.size;
  if (has_extra) builder.round().reduce(circle.rank_at(core));
  for (int distance = 1; distance < core; distance *= 2) {
    const int partner = circle.ranks[circle.position ^ distance];
    builder.round().send(partner).round().reduce(partner);  // The values must be gone before they change.
  }
  if (has_extra) builder.round().send(circle.rank_at(core));
}

void add_barrier(Builder& builder, const Circle& circle) {
  for (int distance = 1; distance < circle.size; distance *= 2) {
    builder.round().send(circle.rank_at(distance), 0, Place::nothing);
    builder.receive(circle.rank_at(-distance), 0, Place::nothing);
  }
}

}  // namespace

int Topology::island_count() const { return static_cast<int>(std::set(islands.begin(), islands.end()).size()); }

Schedule ring_all_reduce(const Topology& topology) {
  Builder builder(topology.size());
  add_ring(builder, everyone(topology));
  return builder.finish();
}

Schedule doubling_all_reduce(const Topology& topology) {
  Builder builder;
  add_doubling(builder, everyone(topology));
  return builder.finish();
}

Schedule two_level_all_reduce(const Topology& topology, bool doubling) {
  std::vector<int> leaders;
  std::vector<int> neighbours;
  std::set<int> led;
  for (int rank = 0; rank < topology.size(); ++rank) {
    if (led.insert(topology.islands[rank]).second) leaders.push_back(rank);
    if (topology.islands[rank] == topology.islands[topology.rank]) neighbours.push_back(rank);
  }
  const int leader = neighbours.front();
  neighbours.erase(neighbours.begin());
  const int parts = doubling ? 1 : static_cast<int>(leaders.size());
  Builder builder(parts);
  const auto round_of_all_parts = [&](auto step) {
    builder.round();
    for (int part = 0; part < parts; ++part) step(part);
  };
  if (topology.rank != leader) {
    round_of_all_parts([&](int part) { builder.send(leader, part); });
    round_of_all_parts([&](int part) { builder.receive(leader, part); });
    return builder.finish();
  }
  // Each neighbour gets its own round, so that the order of the sum does not depend on who is quicker.
  for (const int neighbour : neighbours) round_of_all_parts([&](int part) { builder.reduce(neighbour, part); });
  (doubling ? add_doubling : add_ring)(builder, {leaders, topology.rank});
  round_of_all_parts([&](int part) {
    for (const int neighbour : neighbours) builder.send(neighbour, part);
  });
  return builder.finish();
}

Schedule reduce_scatter(const Topology& topology) {
  const Circle circle = everyone(topology);
  Builder builder(circle.size);
  builder.round().copy(topology.rank, 0);
  for (int distance = 1; distance < circle.size; ++distance) {
    builder.round().send(circle.rank_at(distance), circle.rank_at(distance), Place::input);
    builder.reduce(circle.rank_at(-distance));
  }
  return builder.finish();
}

Schedule ring_all_gather(const Topology& topology) {
  const Circle circle = everyone(topology);
  Builder builder(circle.size);
  builder.round().copy(0, topology.rank);
  for (int hop = 0; hop < circle.size - 1; ++hop) {
    builder.round().send(circle.rank_at(1), circle.rank_at(-hop)).receive(circle.rank_at(-1), circle.rank_at(-hop - 1));
  }
  return builder.finish();
}

Schedule direct_all_gather(const Topology& topology) {
  const Circle circle = everyone(topology);
  Builder builder(circle.size);
  builder.round().copy(0, topology.rank);
  for (int distance = 1; distance < circle.size; ++distance) {
    builder.send(circle.rank_at(distance), 0, Place::input)
        .receive(circle.rank_at(-distance), circle.rank_at(-distance));
  }
  return builder.finish();
}

Schedule all_to_all(const Topology& topology) {
  const Circle circle = everyone(topology);
  Builder builder(circle.size);
  builder.round().copy(topology.rank, topology.rank);
  for (int distance = 1; distance < circle.size; ++distance) {
    builder.round().send(circle.rank_at(distance), circle.rank_at(distance), Place::input);
    builder.receive(circle.rank_at(-distance), circle.rank_at(-distance));
  }
  return builder.finish();
}

// Both broadcasts end in a barrier: the root then learns of a rank that made another call, and cannot run ahead.
Schedule tree_broadcast(const Topology& topology, int root) {
  const Circle circle = everyone_from(topology, root);
  Builder builder;
  const int reach = static_cast<int>(std::bit_floor(static_cast<unsigned>(circle.position)));
  if (circle.position > 0) builder.round().receive(circle.rank_at(-reach));
  builder.round();
  for (int distance = std::max(1, 2 * reach); circle.position + distance < circle.size; distance *= 2) {
    builder.send(circle.rank_at(distance));
  }
  add_barrier(builder, circle);
  return builder.finish();
}

Schedule chain_broadcast(const Topology& topology, int root) {
  const Circle circle = everyone_from(topology, root);
  Builder builder;
  if (circle.position > 0) builder.round().receive(circle.rank_at(-1));
  if (circle.position + 1 < circle.size) builder.round().send(circle.rank_at(1));
  add_barrier(builder, circle);
  return builder.finish();
}

Schedule barrier(const Topology& topology) {
  Builder builder;
  add_barrier(builder, everyone(topology));
  return builder.finish();
}

Schedule send(int to) { return Builder().round().send(to).finish(); }
Schedule receive(int from) { return Builder().round().receive(from).finish(); }

}  // namespace covey::schedules
