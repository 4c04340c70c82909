#pragma once

#include <string_view>

#include "base/time.h"

namespace covey::cluster {

/// Shows the ranks' output, with each line prefixed by its rank. A line that ends in "\r" is a progress line. On a
/// terminal the next line replaces it, and elsewhere one is shown only every so often.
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
