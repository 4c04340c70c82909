#include "worker/local_gradients.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>

#include "base/bytes.h"
#include "base/parallel.h"
#include "gpu/gpu_arena.h"
#include "kernels/reduce.h"

namespace covey {

namespace {

bool is_same_weight(double first, double second) { return std::abs(first - second) < 1e-12; }

}  // namespace

LocalGradients::LocalGradients(Worker& worker, Combine combine)
    : worker_(worker),
      arena_(worker.arena),
      combine_(combine),
      weighted_(combine == Combine::mean),
      entries_(arena_.size()),
      came_whole_(arena_.size()) {}

void LocalGradients::ready(std::size_t parameter, bool known_finite) {
  if (worker_.gpu) worker_.gpu->forget_copy(parameter);
  written(parameter);
  count_pass(parameter);
  Entry& entry = entries_[parameter];
  entry.finite = known_finite;
  // A gradient that took several passes last time will probably change again, so sending it now would be a waste.
  // And while the planner watches, traffic would blur its timings.
  const bool held = holds_ > 0 || worker_.observer.watches;
  if (++entry.passes < entry.passes_last_step || held || samples_ == 0) return;
  if (!worker_.gpu || worker_.is_resident) return send(parameter);
  worker_.gpu->stage_gradient(parameter, [this, parameter] { send(parameter); });
}

void LocalGradients::recorded(std::size_t parameter) {
  Entry& entry = entries_.at(parameter);
  entry.exists = entry.has_factors = entry.was_recorded = true;
  count_pass(parameter);
}

void LocalGradients::count_pass(std::size_t parameter) {
  worker_.observer.saw_gradient(parameter);
  if (!first_time_) first_time_ = Clock::now();
  reduced_ = false;
  in_progress_ = moved_on_ = true;
  if (std::exchange(pass_counted_, true)) return;
  samples_seen_ += samples_;
  rows_seen_ += batch_.first;
}

void LocalGradients::written(std::size_t parameter) {
  Entry& entry = entries_.at(parameter);
  entry.exists = entry.in_arena = true;
  entry.sent = entry.finite = false;
}

void LocalGradients::changed(std::size_t parameter) {
  if (worker_.gpu) worker_.gpu->forget_copy(parameter);
  replaced(parameter);
}

void LocalGradients::replaced(std::size_t parameter) {
  written(parameter);
  Entry& entry = entries_[parameter];
  entry.is_leftover = entry.is_leftover && reduced_;
  entry.is_misweighted = false;
  edited_ = moved_on_ = true;
  if (std::exchange(entry.has_factors, false)) worker_.now().factors.drop_passes(parameter);
}

void LocalGradients::multiplied_out(std::size_t parameter) {
  written(parameter);
  entries_[parameter].has_factors = false;
  worker_.now().factors.drop_passes(parameter);
}

void LocalGradients::dropped(std::size_t parameter) {
  if (worker_.gpu) worker_.gpu->forget_copy(parameter);
  Entry& entry = entries_.at(parameter);
  if (!entry.exists) return;
  if (entry.has_factors) worker_.now().factors.drop_passes(parameter);
  if (worker_.is_gradient_spare[parameter]) worker_.release_gradient(parameter);
  worker_.is_gradient_spare[parameter] = false;
  entry = {.passes_last_step = entry.passes_last_step};
  edited_ = moved_on_ = true;
  if ((in_progress_ || reduced_) && std::ranges::none_of(entries_, &Entry::exists)) {
    // The step was given up, as a gradient scaler does after an overflow.
    gave_up_ = gave_up_ || reduced_;
    in_progress_ = reduced_ = accumulated_ = pass_counted_ = was_weighed_ = is_counted_in_ = false;
    samples_seen_ = rows_seen_ = 0;
    if (!declared_) adopt_batch();
  }
}

void LocalGradients::check(std::size_t parameter) {
  const Tensor& tensor = arena_.parameter(parameter);
  bool& finite = entries_[parameter].finite;
  // The owners of a resident model check all of it at once.
  finite = finite || worker_.is_resident;
  if (finite) return;
  std::atomic<bool> all_finite = true;
  in_blocks(worker_.threads, tensor.bytes(), 4 * kParallelBytes, [&](std::size_t first, std::size_t bytes) {
    if (!kernels::all_finite(tensor.dtype, arena_.gradient(parameter) + first, bytes / size_of(tensor.dtype)))
      all_finite = false;
  });
  finite = all_finite;
}

// Checking here, while the gradient is still in the cache, spares the owners a second pass and names the culprit.
void LocalGradients::send(std::size_t parameter) {
  Entry& entry = entries_[parameter];
  // Beside factors, the arena often holds nothing but what zero_grad(set_to_none=False) left.
  if (entry.in_arena && entry.has_factors &&
      all_zero({arena_.gradient(parameter), arena_.parameter(parameter).bytes()}))
    entry.in_arena = false;
  if (!entry.in_arena) return;
  send_(parameter);
  check(parameter);
  entry.sent = true;
}

void LocalGradients::send_all() {
  for (std::size_t parameter = 0; parameter < entries_.size(); ++parameter) {
    if (entries_[parameter].exists) send(parameter);
  }
}

void LocalGradients::set_batch(double rows, double total) {
  batch_ = {rows, total};
  if (declared_ || is_pinned_ || ((in_progress_ || was_weighed_) && total == 0)) return;
  if (!in_progress_ && total > 0 && weighted_ && !is_same_weight(leftover_weight_, rows / total) &&
      std::ranges::any_of(entries_, &Entry::is_leftover)) {
    share_ = samples_ = leftover_weight_;
    in_progress_ = true;
  }
  if (in_progress_) {
    change_share(rows, rows / total);
  } else {
    adopt_batch();
  }
}

void LocalGradients::adopt_batch() {
  const auto [rows, total] = batch_;
  samples_ = total > 0 ? rows : 1;
  share_ = total > 0 ? std::optional(rows / total) : std::nullopt;
}

bool LocalGradients::try_set_samples(double samples) {
  if (!std::isfinite(samples) || samples < 0)
    fail("set_samples was given ", samples, "; it needs a count of 0 or more");
  if (std::exchange(declared_, true) || was_weighed_) return false;
  samples_ = samples;
  share_.reset();
  if (pass_counted_) samples_seen_ = samples;
  return true;
}

void LocalGradients::settle_shares(std::span<const Report> reports, const Report& own) {
  double total = 0;
  double next_total = 0;
  for (const Report& report : reports) {
    total += report.samples;
    next_total += report.next.samples;
  }
  if (!share_) share_ = total > 0 ? own.samples / total : 0;
  accumulated_ = true;
  if (own.intent == Intent::next_pass)
    change_share(own.next.samples, next_total > 0 ? own.next.samples / next_total : 0);
}

void LocalGradients::begin_weighed_pass() {
  is_pinned_ = was_weighed_ = true;
  if (in_progress_ || !weighted_ || std::ranges::none_of(entries_, &Entry::is_leftover)) return;
  share_ = samples_ = leftover_weight_;
  in_progress_ = true;
}

void LocalGradients::count_in(double rows) {
  is_counted_in_ = in_progress_ = moved_on_ = pass_counted_ = true;
  reduced_ = false;
  samples_seen_ += rows;
  rows_seen_ += rows;
}

double LocalGradients::squared_norm(std::size_t parameter) {
  constexpr std::size_t kBlockBytes = 4 * kParallelBytes;
  const Tensor& tensor = arena_.parameter(parameter);
  std::vector<double> parts(ceil_div(tensor.bytes(), kBlockBytes));
  in_parallel(threads_for(tensor.bytes(), worker_.threads), parts.size(), [&](std::size_t, std::size_t part) {
    const std::size_t bytes = std::min(kBlockBytes, tensor.bytes() - part * kBlockBytes);
    parts[part] = kernels::sum_of_squares(tensor.dtype, arena_.gradient(parameter) + part * kBlockBytes,
                                          bytes / size_of(tensor.dtype));
  });
  const double sum = std::accumulate(parts.begin(), parts.end(), 0.0);
  entries_[parameter].finite = std::isfinite(sum);
  return sum;
}

void LocalGradients::change_share(double samples, double share) {
  accumulated_ = true;
  if (samples == 0 && in_progress_) return;  // A mean over no samples adds nothing, so the old share can stay.
  const double ratio = samples_ == 0 ? 0 : (weighted_ && share > 0 ? share_.value_or(share) / share : 1);
  for (std::size_t parameter = 0; ratio != 1 && in_progress_ && parameter < entries_.size(); ++parameter) {
    if (entries_[parameter].has_factors) worker_.now().factors.scale_passes(parameter, ratio);
    if (!entries_[parameter].in_arena) continue;
    const Tensor& tensor = arena_.parameter(parameter);
    if (worker_.gpu) {
      worker_.gpu->scale_gradient(parameter, ratio);
    } else if (ratio == 0) {
      std::fill_n(arena_.gradient(parameter), tensor.bytes(), std::byte{});
    } else {
      kernels::divide(tensor.dtype, arena_.gradient(parameter), 1 / ratio, tensor.count());
    }
    written(parameter);
    reduced_ = false;
  }
  if (ratio != 1 && in_progress_) {
    // Zeroing a leftover was right only if its weight was 0.
    leftover_weight_ = ratio != 0 ? leftover_weight_ / ratio : leftover_weight_ == 0 ? share : leftover_weight_;
    moved_on_ = true;
  }
  samples_ = samples;
  share_ = share;
  pass_counted_ = false;
}

void LocalGradients::describe(Intent intent, Report& report, std::span<std::uint8_t> forms,
                              std::span<const Rule> rules) {
  const bool active = intent != Intent::finish;
  // With no pass since the last step, leftovers keep the weight that they had in it.
  const bool repeats = !in_progress_ && !reduced_ && intent != Intent::next_pass &&
                       std::ranges::any_of(entries_, &Entry::is_leftover) &&
                       std::ranges::equal(entries_, entries_, {}, &Entry::exists, &Entry::is_leftover);
  const double samples = repeats ? leftover_weight_ : samples_;
  const bool sends = active && intent != Intent::next_pass && (samples > 0 || reduced_);
  report = {.intent = intent,
            .reduced = reduced_,
            .accumulated = accumulated_ || repeats,
            .edited_gradients = edited_ && active,
            .moved_on = moved_on_};
  if (std::exchange(gave_up_, false)) report.news |= kGaveUp;
  for (std::size_t parameter = 0; parameter < entries_.size(); ++parameter) {
    const Entry& entry = entries_[parameter];
    const bool is_due = intent != Intent::step_split_layers || worker_.now().holding(parameter).is_split();
    forms[parameter] = kNoGradient;
    if (!entry.exists || !(reduced_ || (sends && is_due))) continue;
    if (!entry.sent) reduced_ ? check(parameter) : send(parameter);
    forms[parameter] = entry.in_arena ? kInArena : kFactorsAlone;
    report.has_gradients = 1;
    report.not_finite |= entry.in_arena && !entry.finite;
  }
  report.has_gradients |= is_counted_in_ && sends;
  report.rows = active ? rows_seen_ : 0;
  report.samples = active ? samples : 0;
  report.share = !active ? 0 : repeats ? leftover_weight_ : share_.value_or(-1);
  report.samples_seen = active ? samples_seen_ : 0;
  if (active && !reduced_) describe_leftovers(report, rules);
}

void LocalGradients::describe_leftovers(Report& report, std::span<const Rule> rules) const {
  for (std::size_t parameter = 0; parameter < entries_.size(); ++parameter) {
    const Entry& entry = entries_[parameter];
    Leftover& first = rules[parameter].kind != Rule::Kind::none ? report.trained_leftover : report.other_leftover;
    if (entry.is_leftover && (!first.exists() || entry.is_misweighted))
      first = {parameter, entry.is_misweighted ? std::numeric_limits<double>::quiet_NaN() : leftover_weight_};
  }
}

void LocalGradients::become_reduced(const Contributions& from) {
  for (std::size_t parameter = 0; parameter < entries_.size(); ++parameter) {
    replaced(parameter);
    Entry& entry = entries_[parameter];
    entry.exists = entry.in_arena = from.is_used(parameter);
    // A mean, a minimum or a maximum of the workers' copies is the gradient again, but their sum is not.
    entry.is_leftover = tracks_leftovers_ && entry.exists && combine_ == Combine::sum;
  }
  leftover_weight_ = 1.0 / worker_.group.size();
  reduced_ = true;
  edited_ = false;
}

void LocalGradients::set_share_of_reduced(double share) {
  if (weighted_ && share_) share_ = share;
}

void LocalGradients::end_step(double weight) {
  const bool is_weighed = tracks_leftovers_ && weighted_ && !reduced_ && worker_.group.size() > 1;
  const bool weight_has_moved = is_weighed && !is_same_weight(weight, leftover_weight_);
  for (std::size_t parameter = 0; Entry& entry : entries_) {
    const bool sends_factors = plan::sends_factors(worker_.now().plan.placements[parameter].choice);
    came_whole_[parameter++] = sends_factors && entry.passes > 0 && !entry.was_recorded;
    entry = {.exists = entry.exists,
             .in_arena = entry.in_arena,
             .has_factors = entry.has_factors,
             .is_leftover = is_weighed ? entry.exists : entry.is_leftover,
             .is_misweighted = entry.is_misweighted || (entry.is_leftover && weight_has_moved),
             .passes_last_step = entry.passes};
  }
  if (is_weighed) leftover_weight_ = weight;
  moved_on_ = false;
  samples_seen_ = rows_seen_ = 0;
  pass_counted_ = in_progress_ = declared_ = accumulated_ = reduced_ = false;
  is_pinned_ = was_weighed_ = is_counted_in_ = false;
  adopt_batch();
}

}  // namespace covey
