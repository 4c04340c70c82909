#pragma once

#include <deque>
#include <optional>

#include "base/elements.h"
#include "base/matrix.h"
#include "net/socket.h"

namespace covey::net {

struct Message {
  /// Kind 0 is a heartbeat. The caller defines the other kinds, and what the fields mean.
  struct Head {
    std::uint8_t kind = 0;
    std::uint8_t form = 0;
    std::uint16_t slot = 0;
    std::uint32_t chunk = 0;
    std::uint64_t id = 0;
    std::int64_t number = 0;
    double weight = 0;
    std::uint64_t bytes = 0;
  };

  Head head;
  Matrix body;

  /// Allocates a new body, which is aligned to a cache line and is not cleared.
  std::byte* make_room(std::size_t bytes);
  Message& with_text(std::string_view text);
  [[nodiscard]] std::string_view text() const;
};

/// Messages to and from one peer, over a connection that may end without harm to any other. No method blocks, and one
/// thread at a time may call them.
class Channel {
 public:
  static constexpr std::size_t kMaxBodyBytes = 16 * kMiB;

  explicit Channel(Socket socket) : socket_(std::move(socket)) {}

  void send(Message message);
  /// Throws if the peer announces more than the limit.
  std::optional<Message> receive();
  [[nodiscard]] std::size_t queued_bytes() const { return queued_bytes_; }
  [[nodiscard]] bool ended() const { return ended_; }
  [[nodiscard]] bool is_silent(double timeout) const { return seconds_since(heard_) > timeout; }

  /// Sends queued messages and heartbeats, and then sleeps until there is more to do, for one tick at most.
  static void attend(std::span<Channel* const> channels, const Waker& waker, double timeout);

 private:
  void flush();
  bool fill(std::byte* into, std::size_t size, std::size_t& filled);

  Socket socket_;
  std::deque<Message> outgoing_;
  std::size_t queued_bytes_ = 0;
  std::size_t written_ = 0;
  Message incoming_;
  std::size_t head_filled_ = 0;
  std::size_t body_filled_ = 0;
  Clock::time_point heard_ = Clock::now();
  Clock::time_point spoke_ = Clock::now();
  bool readable_ = false;
  bool ended_ = false;
};

}  // namespace covey::net
