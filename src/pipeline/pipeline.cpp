#include "pipeline/pipeline.h"

#include <bit>
#include <cmath>
#include <numbers>

#include "base/bytes.h"
#include "gpu/gpu_arena.h"
#include "tuning/survey.h"

namespace covey {
namespace {

bool stands_in(const Report& report) { return report.intent == Intent::finish; }

}  // namespace

Pipeline::Pipeline(Worker& worker, LocalGradients& gradients, Tuner& tuner, const Configuration& config,
                   const std::vector<Rule>& rules)
    : worker_(worker), gradients_(gradients), planner_(worker, gradients, tuner, config, rules) {}

std::unique_ptr<pipeline::Mailbox> Pipeline::open_mailbox() {
  // The arrangements take their ids from the small numbers.
  const std::uint64_t id = mix(mix(worker_.communicator->context(), worker_.number), ~mailboxes_++);
  return std::make_unique<pipeline::Mailbox>(worker_.communicator, id);
}

void Pipeline::count_call(double rows, double seconds) {
  calls_ += 1;
  rows_ += rows;
  seconds_ += seconds;
}

std::vector<Pipeline::GradientNorm> Pipeline::share_norms() {
  constexpr double kNone = -1;
  constexpr double kUnknown = -2;
  const std::size_t count = worker_.arena.size();
  std::vector<double> own(count, kNone);
  for (std::size_t parameter = 0; parameter < count; ++parameter) {
    if (!gradients_.exists(parameter)) continue;
    const bool is_at_hand = !worker_.gpu && is_staged(parameter) && !gradients_.has_factors(parameter);
    own[parameter] = is_at_hand ? gradients_.squared_norm(parameter) : kUnknown;
  }
  const std::vector<double> all = survey::from_all<double>(worker_.group, own);
  std::vector<GradientNorm> norms(count);
  for (std::size_t index = 0; index < all.size(); ++index) {
    if (all[index] == kNone) continue;
    GradientNorm& gradient = norms[index % count];
    gradient.norm.reset();
    if (!std::exchange(gradient.exists, true) && all[index] != kUnknown)
      gradient.norm = std::sqrt(all[index]) / worker_.group.size();
  }
  return norms;
}

void Pipeline::note_scaling(std::size_t parameter, double factor) {
  // Processors may round a factor differently, and only its holder's is applied, so the last bits do not count.
  constexpr unsigned kIgnoredBits = 40;
  scalings_ += mix(parameter, std::bit_cast<std::uint64_t>(factor * std::numbers::pi) >> kIgnoredBits);
}

bool Pipeline::holds(std::size_t parameter) const {
  return worker_.now().holding(parameter).is_held_by(worker_.group.rank());
}

void Pipeline::lend(std::size_t parameter) {
  if (is_staged(parameter))
    worker_.arrivals.wait_for_all();  // Under overlap_forward, its holder may still be updating it.
  if (worker_.now().staged.lend(parameter) && worker_.gpu)
    worker_.gpu->put(Arena::weights, [&](std::size_t other) { return other == parameter; });
}

void Pipeline::refuse_if_too_large(std::string_view what) const {
  if (planner_.is_too_large()) fail("the model is too large for one worker, so the loop cannot ", what);
}

void Pipeline::check_attendance(std::span<const Report> reports) const {
  const auto absent = std::ranges::find_if(reports, stands_in);
  if (absent == reports.end() || !planner_.stages()) return;
  fail(worker_.communicator->name(static_cast<int>(absent - reports.begin())),
       " has left its loop, and the pipeline needs it; let every worker call forward_backward() for every batch, if "
       "need be with no rows, as a Loader does");
}

void Pipeline::check_scalings(std::span<const Report> reports) const {
  const auto ranks = find_dissent(reports, &Report::scalings, std::not_fn(stands_in));
  if (!ranks) return;
  fail(worker_.communicator->name(ranks->first), " and ", worker_.communicator->name(ranks->second),
       " clip or scale the gradients differently; in a pipeline, every worker must make the same change");
}

bool Pipeline::after_step(std::span<const Report> reports) {
  const double calls = std::max(1.0, std::exchange(calls_, 0));
  const double rows = std::exchange(rows_, 0) / calls;
  const double seconds = std::exchange(seconds_, 0) / calls;
  scalings_ = 0;
  return std::ranges::none_of(reports, stands_in) && planner_.after_step(seconds, rows);
}

}  // namespace covey
