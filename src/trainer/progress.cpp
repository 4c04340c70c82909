#include "trainer/progress.h"

#include <unistd.h>

#include <iostream>
#include <utility>

#include "base/environment.h"
#include "base/text.h"
#include "group/discovery.h"

namespace covey::trainer {

void Progress::say(const std::string& line) {
  if (!speaks_) return;
  if (std::exchange(line_is_open_, false)) std::cerr << "\x1b[K";
  std::cout << line << "\n" << std::flush;
  // A permanent line follows a pause, such as an evaluation, which must not count towards the rate of steps.
  start_counting();
}

void Progress::start_counting() {
  counted_from_ = Clock::now();
  steps_since_ = samples_since_ = 0;
}

void Progress::step(const std::string& epoch, std::int64_t done, std::int64_t total, double loss, double samples,
                    const std::function<Pace()>& pace) {
  constexpr std::int64_t kBarWidth = 10;
  constexpr double kSmoothing = 0.1;
  static const bool terminal = isatty(STDERR_FILENO) != 0;
  // Covey's launcher takes a line that ends in a carriage return as one to draw over.
  static const bool live = terminal || get_variable(kVictimFileVariable);
  steps_since_ += 1;
  samples_since_ += samples;
  const double seconds = seconds_since(counted_from_);
  if (!speaks_ || seconds_since(shown_) < (live ? 0.2 : 5)) return;
  seconds_per_step_ += (seconds / steps_since_ - seconds_per_step_) * (seconds_per_step_ == 0 ? 1 : kSmoothing);
  const std::int64_t filled = std::min(kBarWidth, kBarWidth * done / total);
  const auto [waiting, laggard] = pace();
  std::cerr << cat(terminal ? "\x1b[K\x1b[?7l" : "", "epoch ", epoch, " [", std::string(filled, '#'),
                   std::string(kBarWidth - filled, '.'), "] loss ", fixed(loss, 4), "  ",
                   fixed(samples_since_ / seconds, 0), " samples/s  ",
                   duration(seconds_per_step_ * static_cast<double>(total - done)), " left  waiting ", percent(waiting),
                   laggard.empty() ? "" : " for ", laggard, terminal ? "\x1b[?7h" : "", live ? "\r" : "\n");
  line_is_open_ = terminal;
  shown_ = Clock::now();
  start_counting();
}

}  // namespace covey::trainer
