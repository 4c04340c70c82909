#include "tuning/monitor.h"

#include <algorithm>
#include <cmath>

#include "group/communicator.h"
#include "tuning/survey.h"

namespace covey {
namespace {

constexpr std::size_t kLeastWindow = 5;
constexpr std::size_t kLongestWindow = 200;
// Short steps get longer windows, since their times are noisy and each window ends with an all-gather.
constexpr double kWindowSeconds = 1;
constexpr double kLeastChange = 0.2;
constexpr double kPauseOverCost = 50;

double median(std::vector<Monitor::Reading> readings, double Monitor::Reading::* field) {
  std::ranges::sort(readings, {}, field);
  return readings[readings.size() / 2].*field;
}

double now() { return Seconds(Clock::now().time_since_epoch()).count(); }

}  // namespace

Monitor::Monitor(Group group) : group_(std::move(group)), waited_(group_.communicator()->engine().seconds_waited()) {}

double Monitor::seconds_of(std::span<const Reading> readings) {
  // A worker also waits while another runs its own code between steps, so the shortest time is the truest.
  double seconds = readings[0].work + readings[0].waited;
  for (const Reading& reading : readings) seconds = std::min(seconds, reading.work + reading.waited);
  return std::max(seconds, 1e-9);
}

std::optional<std::vector<Monitor::Reading>> Monitor::add(double work, double rows, double longest_seconds) {
  const double before = std::exchange(waited_, group_.communicator()->engine().seconds_waited());
  // The first step under a plan is not typical.
  if (std::exchange(skips_a_step_, false)) return std::nullopt;
  window_.push_back({work, waited_ - before, rows});
  if (window_.size() < std::max(window_size_, kLeastWindow)) return std::nullopt;

  const Reading own{median(window_, &Reading::work), median(window_, &Reading::waited),
                    median(window_, &Reading::rows)};
  std::vector<Reading> readings = survey::one_from_each(group_, own);
  const double seconds = seconds_of(readings);
  since_review_ += seconds * static_cast<double>(window_.size());
  window_.clear();
  window_size_ = static_cast<std::size_t>(std::min<double>(kLongestWindow, kWindowSeconds / seconds));
  const bool is_due = reviewed_.empty() || has_changed(readings) || since_review_ > longest_seconds;
  if (!is_due || since_review_ < pause_) return std::nullopt;
  review_began_ = now();
  return reviewed_ = std::move(readings);
}

bool Monitor::has_changed(std::span<const Reading> readings) const {
  const double least = kLeastChange * std::min(seconds_of(readings), seconds_of(reviewed_));
  return !std::ranges::equal(readings, reviewed_, [&](const Reading& one, const Reading& earlier) {
    return std::abs(one.work - earlier.work) < least && std::abs(one.waited - earlier.waited) < least;
  });
}

void Monitor::end_review(bool has_new_plan) {
  std::array cost = {now() - review_began_};
  group_.broadcast(cost);
  since_review_ = 0;
  // Moving to a new plan has paid for itself, and that plan's prediction is still to be checked.
  pause_ = has_new_plan ? 0 : kPauseOverCost * cost[0];
  if (has_new_plan) reviewed_.clear();
  skips_a_step_ = true;
}

}  // namespace covey
