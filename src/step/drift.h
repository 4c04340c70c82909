#pragma once

#include "worker/report.h"
#include "worker/worker.h"

/// Replicas hold the same bits, and hashes of them prove it now and then.
namespace covey {

/// Hashes a few cache lines of each parameter, which is cheap enough for every step. Returns 0 if steps run on a GPU.
std::uint64_t sample_weights(const Worker& worker);
void hash_weights(const Worker& worker, Report& report);
/// Collective. Fails on every worker if the weights of two workers differ where they should be equal.
void check_replicas(const Worker& worker, std::span<const Report> reports, std::int64_t steps);

}  // namespace covey
