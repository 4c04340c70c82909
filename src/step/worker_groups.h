#pragma once

#include "server/remote.h"
#include "worker/worker.h"

namespace covey {

/// Divides the workers into groups of `group_size` consecutive ranks, and finds their servers. A group's first rank is
/// its *leader*, which has the group's seat at the servers.
struct WorkerGroups {
  WorkerGroups(const Group& workers, int size_of_group) : group(workers), group_size(size_of_group) {}

  [[nodiscard]] int groups() const { return group.size() / group_size; }
  [[nodiscard]] bool leads() const { return group.rank() % group_size == 0; }
  [[nodiscard]] int seat() const { return leads() ? group.rank() / group_size : server::kNoSeat; }
  [[nodiscard]] std::vector<int> all_seats() const;
  [[nodiscard]] Group own_group() const;

  /// Collective. Returns the job's servers if it has any and the options allow, or starts one beside each leader.
  [[nodiscard]] std::vector<server::Endpoint> find_servers(const TrainingOptions& options) const;
  /// Collective. Gives `spec` its id and its numbers of servers and seats.
  [[nodiscard]] std::unique_ptr<server::Remote> open(server::Spec spec,
                                                     std::span<const server::Endpoint> servers) const;

  Group group;
  int group_size;
};

/// The arena's parameters, as servers see them.
std::vector<server::Extent> extents_of(const Arena& arena, const ModelDescription& model);
/// Collective. Marks as dormant the parameters that all workers have frozen, and returns which those are.
std::vector<bool> make_frozen_dormant(const Group& group, const Arena& arena, std::span<server::Extent> extents);

}  // namespace covey
