#include "record/standing.h"

#include <iomanip>
#include <span>

#include "base/text.h"
#include "plan/words.h"

namespace covey::record {
namespace {

std::span<const History::Point> curve_of(const History& run, std::string_view name) {
  const auto found = run.curves.find(std::string(name));
  return found == run.curves.end() ? std::span<const History::Point>() : found->second;
}

// A median, since a pause for an evaluation or a save makes one point slow.
std::optional<double> recent(std::span<const History::Point> curve) {
  constexpr std::size_t kPoints = 5;
  if (curve.empty()) return std::nullopt;
  std::vector<double> values;
  for (const History::Point& point : curve.last(std::min(curve.size(), kPoints))) values.push_back(point.value);
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace

Standing Standing::of(const History& run) {
  Standing standing{.step = run.steps,
                    .seconds_per_step = recent(curve_of(run, kSecondsPerStep)),
                    .samples_per_second = recent(curve_of(run, kSamplesPerSecond))};
  if (const auto losses = curve_of(run, "loss"); !losses.empty()) standing.loss = losses.back().value;
  const auto done = curve_of(run, kFractionDone);
  if (done.empty() || !standing.seconds_per_step || !(done.back().value > done.front().value)) return standing;
  const double steps_in_all =
      static_cast<double>(done.back().step - done.front().step) / (done.back().value - done.front().value);
  const double steps_left = (1 - done.back().value) * steps_in_all - static_cast<double>(run.steps - done.back().step);
  constexpr double kMaxSeconds = 1e9;
  standing.seconds_left = std::clamp(steps_left * *standing.seconds_per_step, 0.0, kMaxSeconds);
  return standing;
}

std::string Standing::loss_text() const { return loss ? cat(std::setprecision(4), *loss) : "-"; }

std::string Standing::speed_text() const {
  if (samples_per_second) return cat(fixed(*samples_per_second, *samples_per_second < 10 ? 1 : 0), " samples/s");
  return seconds_per_step ? plan::milliseconds(*seconds_per_step) + "/step" : "-";
}

std::string Standing::time_left_text() const { return seconds_left ? duration(*seconds_left) : "-"; }

}  // namespace covey::record
