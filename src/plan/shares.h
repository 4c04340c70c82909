#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace covey {

/// Scales `shares` to add up to 1, or returns equal ones if it is empty. It throws for invalid shares.
std::vector<double> normalise_shares(std::span<const double> shares, int workers);

/// Returns the half-open range of the `total` items that belongs to `rank`.
std::pair<std::int64_t, std::int64_t> share_range(std::span<const double> normalised, int rank, std::int64_t total);

}  // namespace covey
