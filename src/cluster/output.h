#pragma once

#include <deque>
#include <mutex>

#include "cluster/records.h"

/// What tasks print. Each start of a task has a run of numbered blobs, and one more that says which of them exist.
namespace covey::cluster {

/// Of one start of a task, the store keeps the last so many bytes, or blobs.
constexpr std::size_t kMaxOutputBytes = 32 * kMiB;
constexpr std::size_t kMaxOutputBlobs = 4096;

struct Line {
  double time = 0;
  int stream = 1;
  std::string label;
  std::string text;  ///< With its end, which is "\r" for a progress line.
};

class OutputWriter {
 public:
  OutputWriter(const std::string& job, const Task& task);

  /// Never waits for the store. While that is down, the oldest lines give way.
  void add(int stream, std::string_view text);
  /// From one thread, which may be another.
  void flush(store::Store& store);

 private:
  std::string key_;
  std::string label_;
  std::mutex mutex_;
  std::deque<Line> lines_;
  std::size_t waiting_bytes_ = 0;
  std::size_t dropped_ = 0;
  Deadline next_progress_{0};
  std::string unsent_;
  std::deque<std::size_t> sizes_;  // Of the blobs from `first_` on.
  std::size_t stored_bytes_ = 0;
  std::int64_t first_ = 0;
  bool is_announced_ = true;
};

class OutputReader {
 public:
  /// What has come since the last call, in the order of its times.
  std::vector<Line> read(store::Store& store, const Job& job);

 private:
  std::map<int, std::int64_t> next_;
  std::map<int, bool> is_complete_;
  double events_until_ = 0;
};

void remove_output(store::Store& store, const Job& job);

}  // namespace covey::cluster
