#include "plan/shares.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/text.h"

namespace covey {

std::vector<double> normalise_shares(std::span<const double> shares, int workers) {
  std::vector<double> result(shares.begin(), shares.end());
  if (result.empty()) result.assign(workers, 1);
  const double total = std::accumulate(result.begin(), result.end(), 0.0);
  if (std::ssize(result) != workers || std::ranges::min(result) < 0 || !std::isfinite(total) || total <= 0) {
    fail("shares is [", join(shares), "]; it must give each of the ", workers,
         " workers a number of 0 or more, and one of them more than 0");
  }
  for (double& share : result) share /= total;
  return result;
}

std::pair<std::int64_t, std::int64_t> share_range(std::span<const double> normalised, int rank, std::int64_t total) {
  const auto border = [&](int worker) -> std::int64_t {
    const double before = std::accumulate(normalised.begin(), normalised.begin() + worker, 0.0);
    return worker == std::ssize(normalised) ? total : std::llround(before * static_cast<double>(total));
  };
  return {border(rank), border(rank + 1)};
}

}  // namespace covey
