#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>

#include "base/time.h"

namespace covey::cluster {

/// The variable that names the pipe from which a rank's debugger reads.
constexpr const char* kKeyboardVariable = "COVEY_KEYBOARD";

/// Lends the launcher's standard input to the ranks that have stopped in a debugger, in the order in which they did.
///
/// A rank asks for a line by printing kAsks and its prompt as a line of its own. With no prompt, it is done.
class Keyboard {
 public:
  static constexpr char kAsks = '\x05';

  struct Answer {
    int rank = 0;
    std::string line;
  };

  /// Returns false for a line that is ordinary output.
  bool takes(int rank, std::string_view label, std::string_view line);
  void forget(int rank);
  /// Shows a prompt that is due, and returns the line for it once that has been typed. It never waits.
  std::optional<Answer> attend();

 private:
  struct Asker {
    int rank = 0;
    std::string prompt;  // It is empty while the rank runs a command.
  };

  std::deque<Asker> askers_;
  std::string typed_;
  bool is_prompt_shown_ = false;
  Deadline turn_ends_{0};
};

}  // namespace covey::cluster
