#include "plan/balance.h"

#include <algorithm>
#include <array>

#include "plan/shares.h"

namespace covey::plan {
namespace {

struct Window {
  std::size_t steps;
  double least_gain;
};
constexpr std::array kWindows = {Window{3, 1.3}, Window{9, 1.12}, Window{31, 1.05}};
constexpr double kLeastSecondsGained = 3e-3;

double slowest(std::span<const double> seconds_per_row, std::span<const double> shares, std::int64_t batch) {
  double longest = 0;
  for (int rank = 0; rank < std::ssize(shares); ++rank) {
    const auto [first, end] = share_range(shares, rank, batch);
    longest = std::max(longest, seconds_per_row[rank] * static_cast<double>(end - first));
  }
  return longest;
}

// Every worker gets whole rows, and at least one, or its speed would never be measured again.
std::vector<double> deal_rows(std::span<const double> seconds_per_row, std::int64_t batch) {
  const int workers = static_cast<int>(seconds_per_row.size());
  std::vector<double> rows(workers);
  std::ranges::transform(seconds_per_row, rows.begin(), [](double seconds) { return 1 / seconds; });
  const std::vector<double> speeds = normalise_shares(rows, workers);
  for (int rank = 0; rank < workers; ++rank) {
    const auto [first, end] = share_range(speeds, rank, batch - workers);
    rows[rank] = static_cast<double>(1 + end - first);
  }
  return normalise_shares(rows, workers);
}

}  // namespace

std::optional<std::vector<double>> Balance::observe(std::vector<double> seconds_per_row, std::span<const double> shares,
                                                    std::int64_t batch) {
  steps_.push_front(seconds_per_row);
  steps_.resize(std::min(steps_.size(), kWindows.back().steps));
  for (const auto& [steps, least_gain] : kWindows) {
    if (steps_.size() < steps || batch <= std::ssize(shares)) break;
    std::vector<double> own(steps);
    for (std::size_t rank = 0; rank < shares.size(); ++rank) {
      for (std::size_t step = 0; step < steps; ++step) own[step] = steps_[step][rank];
      std::ranges::nth_element(own, own.begin() + std::ssize(own) / 2);
      seconds_per_row[rank] = own[steps / 2];
    }
    std::vector<double> better = deal_rows(seconds_per_row, batch);
    const double now = slowest(seconds_per_row, shares, batch);
    const double then = slowest(seconds_per_row, better, batch);
    if (now < then * least_gain || now - then < kLeastSecondsGained) continue;
    steps_.clear();
    return better;
  }
  return std::nullopt;
}

}  // namespace covey::plan
