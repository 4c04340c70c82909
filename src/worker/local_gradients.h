#pragma once

#include <optional>

#include "worker/report.h"
#include "worker/worker.h"

namespace covey {

/// One worker's gradients during a step: which exist, which have been offered, and how much they weigh.
///
/// The arena holds one sum for all passes of a step and the owners apply one weight to it. So when a pass has another
/// share of its global batch than the pass before, the sum so far is rescaled to the new share.
/// A *leftover*, which is a gradient that the caller has not cleared since a step, counts as such an earlier pass.
class LocalGradients {
 public:
  /// Unless `combine` is `mean`, shares only tell whether a worker has samples at all.
  LocalGradients(Worker& worker, Combine combine);

  void ready(std::size_t parameter, bool known_finite);
  /// A backward pass has put factors in the factor buffer.
  void recorded(std::size_t parameter);
  /// The arena now holds all of it.
  void changed(std::size_t parameter);
  void dropped(std::size_t parameter);
  [[nodiscard]] bool exists(std::size_t parameter) const { return entries_.at(parameter).exists; }
  [[nodiscard]] bool is_in_arena(std::size_t parameter) const { return entries_.at(parameter).in_arena; }
  [[nodiscard]] bool has_factors(std::size_t parameter) const { return entries_.at(parameter).has_factors; }
  /// Without it, gradients that are there after a step are taken to be overwritten before the next.
  void track_leftovers(bool track) { tracks_leftovers_ = track; }
  void hold(bool hold) { holds_ += hold ? 1 : -1; }

  void set_batch(double rows, double total);
  /// False if another pass of this step has been declared: the shares of both must then be settled with all workers.
  bool try_set_samples(double samples);
  /// After a `next_pass` round. `own` is this worker's report in it.
  void settle_shares(std::span<const Report> reports, const Report& own);
  [[nodiscard]] double weight() const { return samples_; }

  /// Offers whatever has not been, and fills in this worker's part of a report.
  void describe(Intent intent, Report& report, std::span<std::uint8_t> forms, std::span<const Rule> rules);
  /// The arena now holds the combined gradient of these parameters, and no other.
  void become_reduced(std::span<const std::uint8_t> exists);
  void offer_all();
  /// A later pass adds to the combined gradients, of which this worker's copy then counts as `share`.
  void set_share_of_reduced(double share);
  void forget_reduction() { reduced_ = false; }
  [[nodiscard]] bool reduced() const { return reduced_; }
  /// `weight` is what this worker's gradients had in the step.
  void end_step(double weight);

 private:
  struct Entry {
    bool exists = false;
    bool in_arena = false;
    bool has_factors = false;
    bool offered = false;
    bool finite = false;  // Until it has been scanned or vouched for.
    bool is_leftover = false;
    bool is_misweighted = false;  // A leftover whose parts need different weights.
    int passes = 0;
    int passes_last_step = 0;
  };

  void written(std::size_t parameter);
  void count_pass(std::size_t parameter);
  void check(std::size_t parameter);
  void offer(std::size_t parameter);
  void change_share(double samples, double share);
  void adopt_batch();
  void describe_leftovers(Report& report, std::span<const Rule> rules) const;

  Worker& worker_;
  const Arena& arena_;
  Combine combine_;
  bool weighted_;
  std::vector<Entry> entries_;
  std::pair<double, double> batch_{0, 0};
  double samples_ = 1;
  std::optional<double> share_;
  double samples_seen_ = 0;
  double rows_seen_ = 0;
  bool pass_counted_ = false;
  bool in_progress_ = false;  // This step has had a backward pass.
  bool declared_ = false;
  bool accumulated_ = false;
  bool reduced_ = false;
  bool edited_ = false;    // Since they were reduced.
  bool moved_on_ = false;  // Since the last step.
  bool tracks_leftovers_ = false;
  double leftover_weight_ = 0;
  int holds_ = 0;
};

}  // namespace covey
