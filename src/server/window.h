#pragma once

#include <algorithm>

#include "server/chunks.h"

namespace covey::server {

/// How many bytes of requests to keep under way, so that the link is busy and no queue builds up.
///
/// An answer that comes soon after the quickest ever shows that there is no queue, and the window doubles with each
/// round trip. One that comes later halves it at the same pace. So it follows any change of rate within a few trips.
class Window {
 public:
  [[nodiscard]] bool has_room() const { return under_way_ < size_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  void sent(std::size_t bytes) { under_way_ += bytes; }

  void answered(std::size_t bytes, double seconds) {
    quickest_ = std::min(quickest_, seconds);
    if (seconds > 2 * quickest_ + kQueueSeconds) {
      size_ = std::max(kLeast, size_ - bytes / 2);
    } else if (2 * under_way_ >= size_) {
      size_ = std::min(kMaxWindowBytes, size_ + bytes);
    }
    under_way_ -= bytes;
  }

 private:
  // This allows for one chunk going, one coming back, and one to spare.
  static constexpr std::size_t kLeast = 3 * kMaxChunkBytes;
  // This much queueing keeps the link busy while a loaded host keeps Covey's threads waiting.
  static constexpr double kQueueSeconds = 0.025;

  std::size_t size_ = kLeast;
  std::size_t under_way_ = 0;
  double quickest_ = 1e9;
};

}  // namespace covey::server
