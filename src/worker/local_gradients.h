#pragma once

#include <optional>

#include "worker/report.h"
#include "worker/worker.h"

namespace covey {

/// One worker's gradients during a step: which exist, which have been sent, and how much they weigh. Adapters report
/// what happens to them here.
///
/// The arena holds one sum for all passes of a step and the owners apply one weight to it. So when a pass has another
/// share of its global batch than the pass before, the sum so far is rescaled to the new share.
/// A *leftover*, which is a gradient that the caller has not cleared since a step, counts as such an earlier pass.
class LocalGradients {
 public:
  /// Unless `combine` is `mean`, shares only tell whether a worker has samples at all.
  LocalGradients(Worker& worker, Combine combine);

  using Send = std::function<void(std::size_t parameter)>;
  /// `send` starts a gradient on its way to the owners.
  void send_through(Send send) { send_ = std::move(send); }

  /// A backward pass has finished with this parameter's gradient in the arena. Unless the gradient is `known_finite`,
  /// it is scanned for NaN and infinities before the step.
  void ready(std::size_t parameter, bool known_finite);
  /// A backward pass has put factors in the factor buffer.
  void recorded(std::size_t parameter);
  /// Something else has written the gradient, and the arena now holds all of it.
  void changed(std::size_t parameter);
  /// The gradient is the same, but its factors have been multiplied out into the arena.
  void multiplied_out(std::size_t parameter);
  /// The gradient is gone, as after zero_grad().
  void dropped(std::size_t parameter);
  [[nodiscard]] bool exists(std::size_t parameter) const { return entries_.at(parameter).exists; }
  [[nodiscard]] bool is_in_arena(std::size_t parameter) const { return entries_.at(parameter).in_arena; }
  [[nodiscard]] bool has_factors(std::size_t parameter) const { return entries_.at(parameter).has_factors; }
  /// Whether the plan asked for its factors in the last step, and the passes gave its whole gradient instead.
  [[nodiscard]] bool came_whole(std::size_t parameter) const { return came_whole_.at(parameter); }
  /// Returns the time at which the first gradient since the last call was made.
  std::optional<Clock::time_point> take_first_time() { return std::exchange(first_time_, std::nullopt); }
  /// Without tracking, gradients that remain after a step are assumed to be overwritten before the next.
  void track_leftovers(bool track) { tracks_leftovers_ = track; }
  /// While the holds add up to more than 0, gradients wait for the step instead of leaving during the backward pass.
  void hold(int change) { holds_ += change; }
  [[nodiscard]] int holds() const { return holds_; }

  void set_batch(double rows, double total);
  /// Returns false if this step has a declared pass already. The shares of both must then be settled with all workers.
  bool try_set_samples(double samples);
  /// Works out the passes' shares after a swap of reports for `next_pass`. `own` is this worker's report in that swap.
  void settle_shares(std::span<const Report> reports, const Report& own);
  /// Between these two, set_batch() does not change the weight that a swap of reports gives the passes.
  void begin_weighed_pass();
  void end_weighed_pass() { is_pinned_ = false; }
  /// This worker counts in the step even with no gradient, since a pipeline has computed its `rows` elsewhere.
  void count_in(double rows);
  /// Returns the squared norm of a gradient in the arena, which then needs no scan for NaN.
  double squared_norm(std::size_t parameter);
  [[nodiscard]] double weight() const { return samples_; }
  /// This worker's weight in the current pass, in a unit that all workers share.
  [[nodiscard]] double pass_weight() const { return weighted_ ? samples_ : 1; }

  /// Sends whatever has not been sent, and fills in this worker's part of a report.
  void describe(Intent intent, Report& report, std::span<std::uint8_t> forms, std::span<const Rule> rules);
  /// The arena now holds the combination of these gradients, and no other.
  void become_reduced(const Contributions& from);
  void send_all();
  /// A later pass adds to the combined gradients, of which this worker's copy then counts as `share`.
  void set_share_of_reduced(double share);
  void forget_reduction() { reduced_ = false; }
  /// Whether the arena holds the combined gradients.
  [[nodiscard]] bool reduced() const { return reduced_; }
  /// `weight` is the factor with which this worker's gradients counted in the step.
  void end_step(double weight);

 private:
  struct Entry {
    bool exists = false;
    bool in_arena = false;
    bool has_factors = false;
    bool sent = false;
    bool finite = false;        // It is false until a scan or the adapter shows that the gradient is finite.
    bool was_recorded = false;  // It has had factors in this step, even if they have since been multiplied out.
    bool is_leftover = false;
    bool is_misweighted = false;  // It is a leftover whose parts need different weights.
    int passes = 0;
    int passes_last_step = 0;
  };

  void written(std::size_t parameter);
  void replaced(std::size_t parameter);
  void count_pass(std::size_t parameter);
  void check(std::size_t parameter);
  void send(std::size_t parameter);
  void change_share(double samples, double share);
  void adopt_batch();
  void describe_leftovers(Report& report, std::span<const Rule> rules) const;

  Worker& worker_;
  const Arena& arena_;
  Combine combine_;
  bool weighted_;
  Send send_;
  std::vector<Entry> entries_;
  std::vector<bool> came_whole_;
  std::optional<Clock::time_point> first_time_;
  std::pair<double, double> batch_{0, 0};
  double samples_ = 1;
  std::optional<double> share_;
  double samples_seen_ = 0;
  double rows_seen_ = 0;
  bool pass_counted_ = false;
  bool in_progress_ = false;  // This step has had a backward pass.
  bool declared_ = false;
  bool is_pinned_ = false;
  bool was_weighed_ = false;
  bool is_counted_in_ = false;
  bool accumulated_ = false;
  bool reduced_ = false;
  bool edited_ = false;    // Gradients have changed since they were reduced.
  bool gave_up_ = false;   // The loop has dropped reduced gradients since the last report.
  bool moved_on_ = false;  // Gradients have changed since the last step.
  bool tracks_leftovers_ = false;
  double leftover_weight_ = 0;
  int holds_ = 0;
};

}  // namespace covey
