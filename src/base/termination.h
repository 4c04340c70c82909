#pragma once

namespace covey {

/// The status of a process that saved its state and left on SIGTERM: what a shell reports for that signal.
constexpr int kTerminatedStatus = 143;

/// From now on, SIGTERM only makes sigterm_received() true.
void watch_for_sigterm();
bool sigterm_received();

}  // namespace covey
