#include "cluster/keyboard.h"

#include <poll.h>
#include <unistd.h>

#include <utility>

#include "base/text.h"
#include "cluster/process.h"

namespace covey::cluster {

bool Keyboard::takes(int rank, std::string_view label, std::string_view line) {
  if (!line.starts_with(kAsks)) return false;
  const std::string_view prompt = trim(line.substr(1));
  if (prompt.empty()) return forget(rank), true;
  if (std::ranges::count(askers_, rank, &Asker::rank) == 0) askers_.push_back({.rank = rank});
  std::ranges::find(askers_, rank, &Asker::rank)->prompt = cat("[", label, "] ", prompt, " ");
  return true;
}

void Keyboard::forget(int rank) {
  if (!askers_.empty() && askers_.front().rank == rank) is_prompt_shown_ = false;
  std::erase_if(askers_, [rank](const Asker& asker) { return asker.rank == rank; });
}

std::optional<Keyboard::Answer> Keyboard::attend() {
  constexpr std::size_t kMaxLine = 4000;  // The shepherd's write of it then never waits.
  constexpr double kTurnSeconds = 2;
  // A rank whose command takes long may be waiting for another that has stopped too.
  const auto ready = std::ranges::find_if(askers_, [](const Asker& asker) { return !asker.prompt.empty(); });
  if (ready == askers_.end() || (ready != askers_.begin() && !turn_ends_.passed())) return std::nullopt;
  std::rotate(askers_.begin(), ready, askers_.end());
  Asker& asker = askers_.front();
  if (!std::exchange(is_prompt_shown_, true)) write_all(STDOUT_FILENO, asker.prompt);
  // Single bytes leave what is typed ahead for the next prompt, or for the shell.
  for (pollfd input{.fd = STDIN_FILENO, .events = POLLIN}; poll(&input, 1, 0) > 0;) {
    char letter = 0;
    const bool has_ended = read(STDIN_FILENO, &letter, 1) <= 0;
    if (!has_ended && letter != '\n') {
      if (letter != '\r' && typed_.size() < kMaxLine) typed_ += letter;
      continue;
    }
    if (has_ended && typed_.empty()) typed_ = "EOF";  // This is how pdb itself spells the end of its input.
    if (has_ended || isatty(STDIN_FILENO) == 0) write_all(STDOUT_FILENO, typed_ + "\n");
    asker.prompt.clear();
    turn_ends_ = Deadline(kTurnSeconds);
    is_prompt_shown_ = false;
    return Answer{asker.rank, std::exchange(typed_, {})};
  }
  return std::nullopt;
}

}  // namespace covey::cluster
