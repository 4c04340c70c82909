#pragma once

#include <cstdint>
#include <vector>

/// Collectives as pure data. A buffer is cut into *segments*, and each segment into *parts*. A schedule says what
/// one rank does with the parts of one segment, in *rounds*: a round's steps begin together, once the round before
/// has finished. The executor runs several segments at once, which pipelines any schedule.
namespace covey::schedules {

enum class Action : std::uint8_t { send, receive, reduce, copy };
enum class Place : std::uint8_t { input, output, nothing };

struct Step {
  Action action;
  int peer;  ///< For `copy`, which goes from the input to the output: the part of the input.
  Place place;
  int part;
  int ordinal;  ///< Counts the transfers between these two ranks in this direction, so both ends agree on it.
};

struct Schedule {
  int parts = 1;
  std::vector<std::vector<Step>> rounds;
};

struct Topology {
  int rank = 0;
  std::vector<int> islands;  ///< By rank. Ranks with the same number share memory.

  [[nodiscard]] int size() const { return static_cast<int>(islands.size()); }
  [[nodiscard]] int island_count() const;
};

/// All-reduce, in place in the output.
Schedule ring_all_reduce(const Topology& topology);
Schedule doubling_all_reduce(const Topology& topology);
/// Each island reduces to its lowest rank; those run a ring, or doubling, and hand the result back.
Schedule two_level_all_reduce(const Topology& topology, bool doubling);

/// Part r is rank r's block.
Schedule reduce_scatter(const Topology& topology);
Schedule ring_all_gather(const Topology& topology);
/// Sends directly to every rank, so that the data arrives after everything that this rank sent before.
Schedule direct_all_gather(const Topology& topology);
Schedule all_to_all(const Topology& topology);

Schedule tree_broadcast(const Topology& topology, int root);
Schedule chain_broadcast(const Topology& topology, int root);
Schedule barrier(const Topology& topology);
Schedule send(int to);
Schedule receive(int from);

}  // namespace covey::schedules
