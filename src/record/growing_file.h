#pragma once

#include <filesystem>
#include <fstream>
#include <utility>

#include "base/text.h"

namespace covey::record {

/// A file that others may read while it grows. After every flush() it is valid, and ends with `tail`.
class GrowingFile {
 public:
  GrowingFile(std::filesystem::path path, std::ios::openmode mode, std::string tail = "")
      : path_(std::move(path)), file_(path_, mode | std::ios::binary), tail_(std::move(tail)) {
    check();
  }

  void add(std::string_view bytes) { pending_ += bytes; }
  void flush() {
    if (pending_.empty()) return;
    file_ << std::exchange(pending_, {}) << tail_ << std::flush;
    if (!tail_.empty()) file_.seekp(-std::ssize(tail_), std::ios::end);
    check();
  }

 private:
  void check() const {
    if (!file_) fail_errno("cannot write " + path_.string());
  }

  std::filesystem::path path_;
  std::ofstream file_;
  std::string tail_;
  std::string pending_;
};

}  // namespace covey::record
