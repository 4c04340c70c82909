#pragma once

#include "strategy/report.h"
#include "strategy/worker.h"

/// Replicas hold the same bits, and hashes of them prove it now and then.
namespace covey {

void hash_weights(const Worker& worker, Report& report);
/// Fails, on every worker, if two that should have the same weights have not.
void check_replicas(const Worker& worker, std::span<const Report> reports, std::int64_t steps);

}  // namespace covey
