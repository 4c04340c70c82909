#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace covey {

/// `shares` scaled to add up to 1; equal ones if it is empty. Refuses what cannot be one share for each worker.
std::vector<double> normalise_shares(std::span<const double> shares, int workers);

/// The first of `total` items that falls to `rank`, and the one past its last.
std::pair<std::int64_t, std::int64_t> share_range(std::span<const double> normalised, int rank, std::int64_t total);

}  // namespace covey
