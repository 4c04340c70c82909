#include "step/drift.h"

#include "base/bytes.h"
#include "base/digest.h"
#include "base/text.h"
#include "gpu/gpu_arena.h"
#include "step/fingerprints.h"

namespace covey {

namespace {

std::span<const std::byte> padded_weights(const Arena& arena, std::size_t parameter) {
  const auto& offsets = arena.offsets();
  return {arena.data(Arena::weights) + offsets[parameter], offsets[parameter + 1] - offsets[parameter]};
}

// Collective. Names the first parameter that differs, unless it is not replicated or the model steps on a GPU.
std::string find_difference(const Worker& worker, int first, int second) {
  const std::size_t count = worker.arena.size();
  std::vector<std::uint64_t> own(count);
  std::vector<std::uint64_t> all(count * worker.group.size());
  for (std::size_t parameter = 0; parameter < count && !worker.is_resident; ++parameter) {
    if (worker.now().holding(parameter).is_replicated())
      own[parameter] = Fingerprints::of(padded_weights(worker.arena, parameter));
  }
  worker.group.all_gather(own, all);
  for (std::size_t parameter = 0; parameter < count; ++parameter) {
    if (all[first * count + parameter] != all[second * count + parameter])
      return " in " + worker.arena.parameter(parameter).name;
  }
  return "";
}

}  // namespace

std::uint64_t sample_weights(const Worker& worker) {
  constexpr std::size_t kSamples = 8;
  std::uint64_t hash = 0;
  for (std::size_t parameter = 0; parameter < worker.arena.size(); ++parameter) {
    if (worker.group.size() == 1 || worker.is_resident || !worker.now().holding(parameter).is_replicated()) continue;
    const auto weights = padded_weights(worker.arena, parameter);
    const std::size_t stride = round_up(ceil_div(weights.size(), kSamples), kCacheLine);
    for (std::size_t at = 0; at < weights.size(); at += stride)
      hash = mix(hash, Fingerprints::of(weights.subspan(at, kCacheLine)));
  }
  return hash;
}

void hash_weights(const Worker& worker, Report& report) {
  if (worker.is_resident) {
    report.weights_hash = worker.gpu->hash_of_weights() | 1U;
    return;
  }
  worker.for_whole_stretches([&](std::size_t offset, std::size_t bytes) {
    const std::uint64_t print = Fingerprints::of({worker.arena.data(Arena::weights) + offset, bytes});
    report.weights_hash = static_cast<std::uint32_t>(mix(report.weights_hash, print));
  });
  report.weights_hash |= 1U;
  const Arrangement& now = worker.now();
  for (std::size_t parameter = 0; now.plan.mesh.axes() > 1 && parameter < worker.arena.size(); ++parameter) {
    if (!now.holding(parameter).is_split()) continue;
    std::uint32_t& hash = report.shard_hashes.at(now.plan.placements[parameter].axis);
    hash = static_cast<std::uint32_t>(mix(hash, checksum(as_text(now.shards.of(parameter).span()))));
  }
}

void check_replicas(const Worker& worker, std::span<const Report> reports, std::int64_t steps) {
  const plan::Mesh& mesh = worker.now().plan.mesh;
  const auto refuse = [&](int first, int second) {
    fail("after ", steps, " steps, the weights of ", worker.communicator->name(first), " and ",
         worker.communicator->name(second), " differ", find_difference(worker, first, second),
         "; any change to weights must be made alike on every worker");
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
