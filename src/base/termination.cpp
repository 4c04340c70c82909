#include "base/termination.h"

#include <atomic>
#include <csignal>
#include <cstdlib>

namespace covey {
namespace {

std::atomic<bool> received = false;
std::atomic<bool> ends_by_throwing = false;

}  // namespace

void watch_for_sigterm() {
  static_cast<void>(std::signal(SIGTERM, [](int) { received = true; }));
}

bool sigterm_received() { return received; }

void end_process_by_throwing() { ends_by_throwing = true; }

void end_process(int status) {
  if (ends_by_throwing) throw ExitRequest{status};
  std::exit(status);
}

// When a handler calls exit() again, glibc runs the remaining handlers and ends with the new status.
void fail_at_exit() {
  const auto turn_into_failure = [](int status, void*) {
    if (status == 0) std::exit(EXIT_FAILURE);
  };
  on_exit(turn_into_failure, nullptr);
}

}  // namespace covey
