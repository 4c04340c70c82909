#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "covey/sampler.h"
#include "exchange/contributions.h"
#include "plan/mesh.h"

/// Workers agree on what to do next by swapping reports. Every decision is a pure function of all the reports, so
/// all workers make the same one.
namespace covey {

/// What a worker wants to do. The least intent of all is served; the other workers then report again.
enum class Intent : std::uint8_t { next_pass, reduce, step_split_layers, step, finish };

/// The flags of `Report::news`. The first two are for gradients that leave in a fixed order, as to servers or by NCCL.
enum GradientNews : std::uint8_t {
  kPushedEarly = 1,    ///< Some of its gradients left during the backward pass.
  kPushedStale = 2,    ///< Those gradients have changed since they left.
  kEditedWeights = 4,  ///< Its weights are no longer the servers'.
  kGaveUp = 8          ///< Its loop has dropped the combined gradients without a step.
};

/// A gradient that the caller has not cleared since a step or a reduction, and the weight with which it must count.
struct Leftover {
  static constexpr std::uint64_t kNone = -1;

  std::uint64_t parameter = kNone;
  double weight = 0;  ///< It is NaN if no single weight is right.

  [[nodiscard]] bool exists() const { return parameter != kNone; }
};

/// What one worker tells all others before a pass of forward_backward().
struct PassReport {
  double samples = 0;  ///< Its weight in the pass. It is 0 for a worker that is not running one.
  double loss = 0;     ///< The mean over those samples.
  double rows = 0;     ///< The rows of its share of the batch.
};

/// Returns the mean loss over all workers' samples, which is NaN if there are none.
double mean_loss(std::span<const PassReport> reports);

/// What one worker tells all others before a step. Flags are bytes, since a peer's bool could hold any value.
struct Report {
  Intent intent = Intent::step;
  std::uint8_t has_gradients = 0;
  std::uint8_t not_finite = 0;
  std::uint8_t reduced = 0;      ///< Its arena holds the combined gradients.
  std::uint8_t accumulated = 0;  ///< Its gradients span passes whose shares may differ.
  std::uint8_t stop = 0;
  std::uint8_t looked = 0;            ///< It asked for the combined gradients.
  std::uint8_t news = 0;              ///< `GradientNews` flags.
  std::uint8_t edited_gradients = 0;  ///< It has changed or dropped gradients since they were combined.
  std::uint8_t moved_on = 0;          ///< Its gradients are no longer those of the last step.
  std::uint8_t looks_back = 0;        ///< It asks for the gradients of the last step.
  std::uint8_t touched_weights = 0;   ///< Its caller may have changed weights.
  std::uint32_t edited_hash = 0;      ///< It hashes a sample of the gradients that the worker has changed.
  std::uint32_t rules_hash = 0;
  std::uint32_t weights_hash = 0;
  std::uint64_t edits_hash = 0;  ///< It hashes a sample of the weights, and the edits to split ones.
  std::array<std::uint32_t, plan::Mesh::kMaxAxes> shard_hashes{};  ///< Split weights have one hash for each axis.
  double samples = 0;                                              ///< Its weight, when `share` is not needed.
  double share = -1;        ///< Its share of the global batch; negative if it does not know.
  PassReport next;          ///< Its next pass, if the intent is `next_pass`.
  double samples_seen = 0;  ///< The samples of all its passes in this step.
  double loss = 0;
  double busy = 0;            ///< Seconds of its own work since the last step.
  double rows = 0;            ///< The rows that a loader gave it in this step.
  std::uint64_t sampler = 0;  ///< Tells that loader's sampler from others; 0 if its shares cannot move.
  Position dealt;

  // The rest is for `LoopChecks`.
  std::uint64_t loader = 0;  ///< Tells its loader from others; 0 if it has none that all workers share.
  std::uint64_t order = 0;   ///< That loader's seed.
  Position position;
  std::uint64_t seed = 0;        ///< The value of `Habits::seed`.
  std::uint64_t data = 0;        ///< Equal on workers that train on the same rows; 0 if not known.
  std::uint64_t state_hash = 0;  ///< It hashes the loop's changes to the optimizer's state.
  std::uint64_t scalings = 0;    ///< It hashes the factors by which the loop has scaled a pipeline's gradients.
  double edited_squares = 0;     ///< The squared norm of a sample of the gradients that it has changed.
  Leftover trained_leftover;     ///< This one is among the parameters that the step updates.
  Leftover other_leftover;

  [[nodiscard]] bool contributes() const { return has_gradients != 0 && samples > 0; }
};

Intent least_intent(std::span<const Report> reports);

/// Fills `weights` with the factor on each worker's gradient, which is 0 for a worker that does not count.
void weigh(std::span<const Report> reports, Combine combine, std::vector<double>& weights);

/// Returns the mean of the contributing workers' losses, weighted by their samples.
double mean_loss(std::span<const Report> reports);

/// Among the reports that `counts` accepts, returns the ranks of the first one and of the first whose `field` differs.
template <class Field, class Counts>
std::optional<std::pair<int, int>> find_dissent(std::span<const Report> reports, Field field, Counts counts) {
  int first = -1;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    if (!counts(reports[rank])) continue;
    if (first < 0) first = rank;
    if (reports[rank].*field != reports[first].*field) return std::pair(first, rank);
  }
  return std::nullopt;
}

}  // namespace covey
