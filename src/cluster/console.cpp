#include "cluster/console.h"

#include <sys/ioctl.h>

#include "base/text.h"
#include "cluster/process.h"

namespace covey::cluster {

void Console::show(int stream, std::string_view label, std::string_view line) {
  constexpr double kPlainProgressSeconds = 5;
  const bool progress = line.ends_with('\r');
  if (progress || line.ends_with('\n')) line.remove_suffix(1);
  if (progress && trim(line).empty()) return;
  const std::string text = cat(prefixed_ ? cat("[", label, "] ") : "", line);
  winsize terminal{};
  clear_progress();
  if (progress && ioctl(stream, TIOCGWINSZ, &terminal) == 0) {
    // Wrapping is turned off, so that a line too long for the terminal still takes one row.
    write_all(stream, cat("\x1b[?7l", text, "\x1b[?7h\r"));
    progress_stream_ = stream;
  } else if (!progress || next_plain_progress_.passed()) {
    write_all(stream, text + "\n");
    if (progress) next_plain_progress_ = Deadline(kPlainProgressSeconds);
  }
}

void Console::clear_progress() {
  if (progress_stream_ >= 0) write_all(std::exchange(progress_stream_, -1), "\x1b[K");
}

}  // namespace covey::cluster
