#include "net/relay.h"

#include <array>

#include "base/elements.h"

namespace covey::net {
namespace {

class Direction {
 public:
  Direction(const Socket& from, const Socket& to) : from_(from), to_(to) {
    const int on = 1;  // A host that vanishes would otherwise hold an idle relay for ever.
    setsockopt(from.fd(), SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
  }

  [[nodiscard]] bool has_ended() const { return has_ended_; }

  [[nodiscard]] pollfd entry() const {
    if (!unsent_.empty()) return {.fd = to_.fd(), .events = POLLOUT};
    return {.fd = has_ended_ ? -1 : from_.fd(), .events = POLLIN};
  }

  void advance() {
    if (unsent_.empty()) {
      const auto received = from_.receive_some(block_.data(), block_.size());
      has_ended_ = !received;
      if (has_ended_) to_.finish_writing();
      unsent_ = std::string_view(block_).substr(0, received.value_or(0));
    }
    // Bytes for an end that has gone are dropped, since its last words may still be on their way back.
    if (!unsent_.empty()) unsent_.remove_prefix(to_.send_some(unsent_).value_or(unsent_.size()));
  }

 private:
  const Socket& from_;
  const Socket& to_;
  std::string block_ = std::string(256 * kKiB, '\0');
  std::string_view unsent_;
  bool has_ended_ = false;
};

}  // namespace

void relay(const Socket& one, const Socket& other, const std::atomic<bool>& stopping) {
  Direction forth(one, other);
  Direction back(other, one);
  while (!stopping && !(forth.has_ended() && back.has_ended())) {
    std::array entries = {forth.entry(), back.entry()};
    poll_for(entries, 0.2);
    if (entries[0].revents != 0) forth.advance();
    if (entries[1].revents != 0) back.advance();
  }
}

}  // namespace covey::net
