#include "step/worker_groups.h"

#include <numeric>

#include "base/bytes.h"
#include "base/digest.h"
#include "config/settings.h"

namespace covey {

std::vector<int> WorkerGroups::all_seats() const {
  std::vector<int> seats(groups());
  std::iota(seats.begin(), seats.end(), 0);
  return seats;
}

Group WorkerGroups::own_group() const {
  std::vector<int> ranks(group_size);
  std::iota(ranks.begin(), ranks.end(), group.rank() / group_size * group_size);
  return group.subgroup(ranks);
}

std::vector<server::Endpoint> WorkerGroups::find_servers(const TrainingOptions& options) const {
  server::Presence& presence = server::Presence::of(group);
  const bool wanted = may_use_servers_apart(options);
  const auto own = std::ssize(group.communicator()->engine().settings().servers);
  std::array<std::int64_t, 2> extremes = {own, -own};
  group.all_reduce(extremes, Op::max);
  if (wanted && extremes[0] != -extremes[1])
    fail("some workers know of ", extremes[0], " servers and others of ", -extremes[1], "; give all the same list");
  if (wanted && own > 0) return presence.servers_apart();
  if (wanted && options.servers)
    fail("servers = apart needs server processes, and the job has none; add --servers, or ps tasks");
  std::vector<int> leaders = all_seats();
  for (int& leader : leaders) leader *= group_size;
  return presence.servers_beside(group, leaders);
}

std::unique_ptr<server::Remote> WorkerGroups::open(server::Spec spec, std::span<const server::Endpoint> servers) const {
  spec.id = Reader(random_bytes(sizeof spec.id)).get<std::uint64_t>();
  group.broadcast(std::span(&spec.id, 1));
  spec.servers = static_cast<int>(servers.size());
  spec.seats = groups();
  auto remote = std::make_unique<server::Remote>(group, spec, servers, seat());
  group.barrier();  // A server forgets a table that all have left, so none may leave before the last has come.
  return remote;
}

std::vector<server::Extent> extents_of(const Arena& arena, const ModelDescription& model) {
  std::vector<server::Extent> extents;
  extents.reserve(arena.size());
  for (std::size_t index = 0; index < arena.size(); ++index)
    extents.push_back({arena.parameter(index).dtype, arena.parameter(index).bytes()});
  for (const LayerDescription& layer : model.layers) {
    const Tensor& weight = arena.parameter(layer.weight);
    if (layer.is_embedding && weight.strides.empty() && weight.count() > 0)
      extents[layer.weight].row_bytes = weight.bytes() / weight.shape[0];
  }
  return extents;
}

std::vector<bool> make_frozen_dormant(const Group& group, const Arena& arena, std::span<server::Extent> extents) {
  std::vector<std::uint8_t> is_frozen(arena.size());
  for (std::size_t index = 0; index < arena.size(); ++index) is_frozen[index] = arena.is_frozen(index);
  group.all_reduce(is_frozen, Op::min);
  for (std::size_t index = 0; index < arena.size(); ++index) extents[index].is_dormant = is_frozen[index] != 0;
  return {is_frozen.begin(), is_frozen.end()};
}

}  // namespace covey
