#include "strategy/drift.h"

#include "base/bytes.h"
#include "base/digest.h"
#include "strategy/gpu_arena.h"

namespace covey {

void hash_weights(const Worker& worker, Report& report) {
  if (worker.is_resident) {
    report.weights_hash = worker.gpu->hash_of_weights() | 1U;
    return;
  }
  const auto add = [](std::uint32_t& hash, std::span<const std::byte> bytes) {
    hash = static_cast<std::uint32_t>(mix(hash, checksum(as_text(bytes))));
  };
  worker.for_whole_stretches([&](std::size_t offset, std::size_t bytes) {
    add(report.weights_hash, {worker.arena.data(Arena::weights) + offset, bytes});
  });
  report.weights_hash |= 1U;
  const Arrangement& now = worker.now();
  for (std::size_t parameter = 0; now.plan.mesh.axes() > 1 && parameter < worker.arena.size(); ++parameter) {
    if (now.holding(parameter).is_split())
      add(report.shard_hashes.at(now.plan.placements[parameter].axis), now.shards.of(parameter).span());
  }
}

void check_replicas(const Worker& worker, std::span<const Report> reports, std::int64_t steps) {
  const plan::Mesh& mesh = worker.now().plan.mesh;
  const auto refuse = [&](int first, int second) {
    fail("after ", steps, " steps, the weights of ", worker.communicator->name(first), " and ",
         worker.communicator->name(second), " differ; any change to weights must be made alike on every worker");
  };
  const auto has_hash = [](const Report& report) { return report.weights_hash != 0; };
  if (const auto ranks = find_dissent(reports, &Report::weights_hash, has_hash)) refuse(ranks->first, ranks->second);
  const auto steps_too = [](const Report& report) { return report.intent == Intent::step; };
  if (const auto ranks = find_dissent(reports, &Report::edits_hash, steps_too)) refuse(ranks->first, ranks->second);
  for (int axis = 0; axis < mesh.axes() && mesh.axes() > 1; ++axis) {
    const std::vector<int> first_line = mesh.line(axis, 0);
    for (int rank = 0; rank < std::ssize(reports); ++rank) {
      const int twin = first_line[mesh.coordinate(axis, rank)];
      const bool comparable = has_hash(reports[rank]) && has_hash(reports[twin]);
      if (comparable && reports[rank].shard_hashes[axis] != reports[twin].shard_hashes[axis]) refuse(twin, rank);
    }
  }
}

}  // namespace covey
