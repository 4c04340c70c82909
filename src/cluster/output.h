#pragma once

#include <deque>
#include <mutex>

#include "cluster/records.h"

/// What tasks print. Each start of a task has a run of numbered blobs, and one more that says which of them exist.
namespace covey::cluster {

/// For each start of a task, the store keeps only the latest output that fits within both of these limits.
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

  /// It never waits for the store. While the store is down, the oldest lines are dropped to make room.
  void add(int stream, std::string_view text);
  /// Only one thread may call this. It need not be the thread that calls add().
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
  /// Returns the lines that have arrived since the last call, ordered by time.
  std::vector<Line> read(store::Store& store, const Job& job);

 private:
  std::map<int, std::int64_t> next_;
  std::map<int, bool> is_complete_;
  double events_until_ = 0;
};

void remove_output(store::Store& store, const Job& job);

}  // namespace covey::cluster
