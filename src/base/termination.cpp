#include "base/termination.h"

#include <atomic>
#include <csignal>

namespace covey {
namespace {

std::atomic<bool> received = false;

}  // namespace

void watch_for_sigterm() {
  static_cast<void>(std::signal(SIGTERM, [](int) { received = true; }));
}

bool sigterm_received() { return received; }

}  // namespace covey
