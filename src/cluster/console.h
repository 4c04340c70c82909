#pragma once

#include <string_view>

#include "base/time.h"

namespace covey::cluster {

/// Shows the ranks' lines, each behind its rank. A line that ends in "\r" is a progress line: on a terminal the next
/// line replaces it, and elsewhere it is left out unless it is the first for a while.
class Console {
 public:
  explicit Console(bool prefixed) : prefixed_(prefixed) {}
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console() { clear_progress(); }

  void show(int stream, std::string_view label, std::string_view line);
  void clear_progress();

 private:
  bool prefixed_;
  int progress_stream_ = -1;
  Deadline next_plain_progress_{0};
};

}  // namespace covey::cluster
