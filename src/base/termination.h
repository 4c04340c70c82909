#pragma once

namespace covey {

/// The status of a process that saved its state and left on SIGTERM: what a shell reports for that signal.
constexpr int kTerminatedStatus = 143;

/// From now on, SIGTERM only makes sigterm_received() true.
void watch_for_sigterm();
bool sigterm_received();

/// end_process() throws this when an interpreter owns the process. It does not derive from std::exception, so that
/// error handlers let it pass.
struct ExitRequest {
  int status = 0;
};

/// From now on, end_process() leaves it to the caller of the library to exit.
void end_process_by_throwing();
/// Ends a process that has no more part in its job: it exits, or throws ExitRequest.
[[noreturn]] void end_process(int status);

/// Turns an exit with status 0 into one with status 1. It is for a failure that comes to light in a destructor, or
/// after the interpreter has gone, where nobody could catch an exception.
void fail_at_exit();

}  // namespace covey
