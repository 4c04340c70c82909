#include "tuning/balancer.h"

#include "base/bytes.h"
#include "plan/shares.h"

namespace covey {

void Balancer::describe(Report& report) const {
  if (sampler_ == nullptr || report.intent == Intent::finish) return;
  const SamplerOptions& options = sampler_->options();
  report.sampler = mix(mix(options.seed, options.batch_size), sampler_->samples());
  for (const double share : sampler_->latest_shares())
    report.sampler = mix(report.sampler, std::bit_cast<std::uint64_t>(share));
  report.sampler |= 1U;
  report.dealt = sampler_->dealt();
}

double Balancer::after_step(std::span<const Report> reports, std::span<const double> wanted) {
  if (reports[0].sampler == 0 || find_dissent(reports, &Report::sampler, [](const Report&) { return true; })) return 0;
  // Loaders prefetch, so new shares can start only after the last batch that any has dealt.
  const Position dealt = std::ranges::max(reports, {}, &Report::dealt).dealt;
  if (std::exchange(has_wanted_shares_, !wanted.empty()) || !wanted.empty()) {
    std::vector<double> shares = normalise_shares(wanted, static_cast<int>(reports.size()));
    if (shares != sampler_->latest_shares()) sampler_->reshare(dealt, std::move(shares));
    return 0;
  }
  if (std::ranges::count(reports, 0, &Report::rows) > 0) return 0;
  std::vector<double> seconds_per_row(reports.size());
  const std::int64_t unit = sampler_->options().multiple_of;  // Shares move in units of this many rows.
  std::ranges::transform(reports, seconds_per_row.begin(),
                         [&](const Report& report) { return report.busy / report.rows * static_cast<double>(unit); });
  const std::int64_t batch = sampler_->options().batch_size;
  if (auto shares = balance_.observe(std::move(seconds_per_row), sampler_->latest_shares(), batch / unit))
    sampler_->reshare(dealt, std::move(*shares));
  return static_cast<double>(batch);
}

}  // namespace covey
