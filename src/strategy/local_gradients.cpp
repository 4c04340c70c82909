#include "strategy/local_gradients.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "kernels/reduce.h"

namespace covey {

LocalGradients::LocalGradients(const Arena& arena, std::vector<GradientExchange*> exchanges, bool weighted)
    : arena_(arena), exchanges_(std::move(exchanges)), weighted_(weighted), entries_(arena.size()) {}

void LocalGradients::ready(std::size_t parameter, bool known_finite) {
  changed(parameter);
  entries_[parameter].finite = known_finite;
  reduced_ = false;
  in_progress_ = true;
  if (!std::exchange(pass_counted_, true)) samples_seen_ += samples_;
  // A gradient that took several passes last time will probably change again, so sending it now would be a waste.
  Entry& entry = entries_[parameter];
  if (++entry.passes >= entry.passes_last_step && !hold_ && samples_ > 0) offer(parameter);
}

void LocalGradients::changed(std::size_t parameter) {
  entries_.at(parameter).exists = true;
  entries_[parameter].offered = entries_[parameter].finite = false;
}

void LocalGradients::dropped(std::size_t parameter) {
  Entry& entry = entries_.at(parameter);
  if (!entry.exists) return;
  entry = {.passes_last_step = entry.passes_last_step};
  if ((in_progress_ || reduced_) && std::ranges::none_of(entries_, &Entry::exists)) {
    // The step was given up, as a gradient scaler does after an overflow.
    in_progress_ = reduced_ = accumulated_ = pass_counted_ = false;
    samples_seen_ = 0;
  }
}

void LocalGradients::check(std::size_t parameter) {
  const Tensor& tensor = arena_.parameter(parameter);
  bool& finite = entries_[parameter].finite;
  finite = finite || kernels::all_finite(tensor.dtype, arena_.gradient(parameter), tensor.count());
}

// Checking here, while the gradient is still in the cache, spares the owners a second pass and names the culprit.
void LocalGradients::offer(std::size_t parameter) {
  exchanges_[parameter]->offer(parameter);
  check(parameter);
  entries_[parameter].offered = true;
}

void LocalGradients::offer_all() {
  for (std::size_t parameter = 0; parameter < entries_.size(); ++parameter) {
    if (entries_[parameter].exists) offer(parameter);
  }
}

void LocalGradients::set_batch(double rows, double total) {
  batch_ = {rows, total};
  if (declared_ || (in_progress_ && total == 0)) return;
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
  if (std::exchange(declared_, true)) return false;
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
    next_total += report.next_samples;
  }
  if (!share_) share_ = total > 0 ? own.samples / total : 0;
  accumulated_ = true;
  if (own.intent == Intent::next_pass)
    change_share(own.next_samples, next_total > 0 ? own.next_samples / next_total : 0);
}

void LocalGradients::change_share(double samples, double share) {
  accumulated_ = true;
  if (samples == 0 && in_progress_) return;  // A mean over no samples adds nothing, so the old share can stay.
  const double ratio = samples_ == 0 ? 0 : (weighted_ && share > 0 ? share_.value_or(share) / share : 1);
  for (std::size_t parameter = 0; ratio != 1 && in_progress_ && parameter < entries_.size(); ++parameter) {
    if (!entries_[parameter].exists) continue;
    const Tensor& tensor = arena_.parameter(parameter);
    if (ratio == 0) {
      std::fill_n(arena_.gradient(parameter), tensor.bytes(), std::byte{});
    } else {
      kernels::divide(tensor.dtype, arena_.gradient(parameter), 1 / ratio, tensor.count());
    }
    changed(parameter);
    reduced_ = false;
  }
  samples_ = samples;
  share_ = share;
  pass_counted_ = false;
}

void LocalGradients::describe(Intent intent, Report& report, std::span<std::uint8_t> exists) {
  const bool active = intent != Intent::finish;
  const bool sends = active && intent != Intent::next_pass && (samples_ > 0 || reduced_);
  report = {.intent = intent, .reduced = reduced_, .accumulated = accumulated_};
  for (std::size_t parameter = 0; parameter < entries_.size(); ++parameter) {
    const Entry& entry = entries_[parameter];
    exists[parameter] = (sends || reduced_) && entry.exists;
    if (exists[parameter] == 0) continue;
    if (!entry.offered) reduced_ ? check(parameter) : offer(parameter);
    report.has_gradients = 1;
    report.not_finite |= !entry.finite;
  }
  report.samples = active ? samples_ : 0;
  report.share = active ? share_.value_or(-1) : 0;
  report.samples_seen = active ? samples_seen_ : 0;
}

void LocalGradients::become_reduced(std::span<const std::uint8_t> exists) {
  for (std::size_t parameter = 0; parameter < entries_.size(); ++parameter) {
    entries_[parameter].exists = exists[parameter] != 0;
    entries_[parameter].offered = entries_[parameter].finite = false;
  }
  reduced_ = true;
}

void LocalGradients::end_step() {
  for (Entry& entry : entries_) entry = {.exists = entry.exists, .passes_last_step = entry.passes};
  samples_seen_ = 0;
  pass_counted_ = in_progress_ = declared_ = accumulated_ = reduced_ = false;
  adopt_batch();
}

}  // namespace covey
