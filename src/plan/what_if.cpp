#include "plan/what_if.h"

#include <algorithm>

#include "base/text.h"
#include "plan/cost.h"

namespace covey::plan {

Profile imagine(Profile profile, const Cluster& cluster) {
  constexpr int kMaxWorkers = 4096;
  if (cluster.workers < 1 || cluster.workers > kMaxWorkers)
    fail("a plan is for 1 to ", kMaxWorkers, " workers, not ", cluster.workers);
  if (!(cluster.link_rate > 0) || !(cluster.delay >= 0)) fail("a link needs a rate above 0 and a delay of 0 or more");
  const Machine first = profile.machines[0];
  double passes_memory = 0;
  for (const Machine& machine : profile.machines) passes_memory += machine.passes_memory;
  for (Use& use : profile.uses) {
    // Each worker sends its own distinct rows, so more workers repeat more.
    use.touched =
        std::min(use.rows, use.touched * std::max(1.0, cluster.workers / static_cast<double>(profile.machines.size())));
  }
  profile.machines.clear();
  profile.shares.clear();
  for (int host = 0; host < cluster.workers; ++host) {
    profile.machines.push_back({.host = host,
                                .memory = first.memory,
                                .link_rate = cluster.link_rate,
                                .delay = cluster.delay,
                                .passes_memory = passes_memory / cluster.workers,
                                .other_memory = first.other_memory});
  }
  return profile;
}

Profile with_batch_size(Profile profile, const Model& model, double rows) {
  constexpr double kMaxRows = 1e9;
  if (!(rows >= 1 && rows <= kMaxRows)) fail("batch_size is ", rows, "; it must be from 1 to 1,000,000,000");
  if (profile.rows == 0)
    fail("a prediction for another batch_size needs the present one; use Covey's Loader, or forward_backward()");
  const double factor = rows / profile.rows;
  const double fixed = fixed_seconds(model, profile);
  profile.seconds = fixed + (profile.seconds - fixed) * factor;
  profile.batch *= factor;
  profile.rows = rows;
  for (Machine& machine : profile.machines) machine.passes_memory *= factor;
  for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
    Use& use = profile.uses[parameter];
    use.rows *= factor;
    use.touched = std::min(use.touched * factor, static_cast<double>(model[parameter].rows * profile.machines.size()));
  }
  return profile;
}

PlanSummary predict_local_sgd(const Model& model, const Profile& profile, std::int64_t local_steps) {
  const auto workers = static_cast<double>(profile.machines.size());
  const Machine& slowest = *std::ranges::min_element(profile.machines, {}, &Machine::speed);
  PlanSummary summary{
      .workers = static_cast<int>(workers), .seconds_alone = profile.seconds, .batch_size = profile.rows};
  if (profile.spans_hosts()) {
    summary.link_rate = std::ranges::min(profile.machines, {}, &Machine::link_rate).link_rate;
    summary.delay = std::ranges::max(profile.machines, {}, &Machine::delay).delay;
  }
  // Each worker sends its change to servers beside the others, and its own server sends them the result.
  const double trips = summary.link_rate > 0 ? 2 * (workers - 1) / workers / static_cast<double>(local_steps) : 0;
  constexpr double kCopies = 3;  // They are the weights, the servers' last answer and the snapshot.
  const double fixed = fixed_seconds(model, profile);
  double computing = fixed + (profile.seconds - fixed) / workers;
  double sending = 0;
  for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
    const Weight& weight = model[parameter];
    const double trained = profile.uses[parameter].gradient_at >= 0 ? 1 : 0;
    const double update = trained * weight.count() / profile.update_rate;
    const double bytes = trips * kWireOverhead * (weight.compressed ? weight.compressed->bytes : weight.bytes());
    const double on_link = bytes > 0 ? bytes / summary.link_rate : 0;
    summary.layers.push_back({weight.label(), "local-sgd", bytes * workers, update + on_link,
                              weight.bytes() * (kCopies + 2 / workers + trained * (1 + profile.state_slots))});
    summary.bytes += bytes * workers;
    summary.memory += summary.layers.back().memory;
    summary.seconds_alone += update;
    computing += update + bytes * kSecondsPerByte;
    sending += on_link;
  }
  summary.seconds = std::max(computing / slowest.speed, sending);
  return summary;
}

}  // namespace covey::plan
