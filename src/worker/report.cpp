#include "worker/report.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/text.h"

namespace covey {
namespace {

void weigh_by_samples(std::span<const Report> reports, std::vector<double>& weights) {
  // Shares of earlier passes were folded into each gradient, so those of the last need not add up to 1.
  const bool by_share = std::ranges::any_of(reports, &Report::accumulated) &&
                        std::ranges::none_of(reports, [](const Report& r) { return r.contributes() && r.share < 0; });
  double total = by_share ? 1 : 0;
  for (const Report& report : reports) {
    if (by_share && !report.contributes()) total -= std::max(0.0, report.share);
    if (!by_share && report.contributes()) total += report.samples;
  }
  if (total < 1e-9) total = 1;
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    weights[rank] *= (by_share ? reports[rank].share : reports[rank].samples) / total;
  }
}

void keep_best(std::span<const Report> reports, std::vector<double>& weights) {
  std::optional<std::size_t> best;
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    if (weights[rank] == 0 || reports[rank].not_finite != 0) continue;
    if (std::isnan(reports[rank].loss)) fail("combine = best needs every worker's loss, and rank ", rank, " gave none");
    if (!best || reports[rank].loss < reports[*best].loss) best = rank;
  }
  for (std::size_t rank = 0; best && rank < reports.size(); ++rank) weights[rank] = rank == *best ? 1 : 0;
}

}  // namespace

Intent least_intent(std::span<const Report> reports) { return std::ranges::min(reports, {}, &Report::intent).intent; }

void weigh(std::span<const Report> reports, Combine combine, std::vector<double>& weights) {
  weights.resize(reports.size());
  std::ranges::transform(reports, weights.begin(), [](const Report& report) { return report.contributes() ? 1 : 0; });
  if (combine == Combine::mean) weigh_by_samples(reports, weights);
  if (combine == Combine::best) keep_best(reports, weights);
}

double mean_loss(std::span<const PassReport> reports) {
  double sum = 0;
  double samples = 0;
  for (const PassReport& report : reports) {
    if (report.samples > 0) sum += report.samples * report.loss;
    samples += report.samples;
  }
  return samples > 0 ? sum / samples : std::numeric_limits<double>::quiet_NaN();
}

double mean_loss(std::span<const Report> reports) {
  double sum = 0;
  double samples = 0;
  for (const Report& report : reports) {
    if (!report.contributes()) continue;
    sum += report.samples * report.loss;
    samples += report.samples;
  }
  return samples > 0 ? sum / samples : std::numeric_limits<double>::quiet_NaN();
}

}  // namespace covey
