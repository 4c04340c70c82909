#include "record/curves.h"

#include <cmath>

namespace covey::record {

bool Curves::hold(std::string_view name, double value) {
  if (name == kFractionDone) fraction_done_ = value;
  if (name == kLearningRate) rate_ = value;
  return name == kFractionDone || name == kLearningRate;
}

void Curves::extend(Journal& journal, std::int64_t step, const std::optional<StepResult>& result) {
  constexpr std::int64_t kPointsInARun = 100;
  constexpr double kLongestSeconds = 10;
  if (result) {
    ++steps_;
    samples_ += result->samples;
  }
  if (result && std::isfinite(result->loss)) {
    losses_ += result->loss * result->samples;
    samples_with_loss_ += result->samples;
  }
  const double seconds = seconds_since(began_);
  const bool is_due = steps_ > 0 && (!result || steps_ >= step / kPointsInARun || seconds >= kLongestSeconds);
  if (result) extend_rate(journal, step, is_due);
  if (!is_due) return;
  if (samples_with_loss_ > 0) journal.add_scalar(step, "loss", losses_ / samples_with_loss_);
  journal.add_scalar(step, kSecondsPerStep, seconds / static_cast<double>(steps_));
  if (counts_samples_) journal.add_scalar(step, kSamplesPerSecond, samples_ / seconds);
  if (const auto done = std::exchange(fraction_done_, {})) journal.add_scalar(step, kFractionDone, *done);
  losses_ = samples_ = samples_with_loss_ = 0;
  steps_ = 0;
  restart_clock();
}

// Further points keep the line within a hundredth of the highest rate at every step, through jumps and cycles too.
void Curves::extend_rate(Journal& journal, std::int64_t step, bool is_due) {
  constexpr double kTolerance = 0.01;
  if (!rate_) return;
  highest_rate_ = std::max(highest_rate_, *rate_);
  const bool has_moved = drawn_rate_ && std::abs(*rate_ - drawn_rate_->second) > kTolerance * highest_rate_;
  if (has_moved && drawn_rate_->first < step - 1) journal.add_scalar(step - 1, kLearningRate, previous_rate_);
  if (has_moved || is_due || !drawn_rate_) {
    journal.add_scalar(step, kLearningRate, *rate_);
    drawn_rate_ = {step, *rate_};
  }
  previous_rate_ = *rate_;
}

}  // namespace covey::record
