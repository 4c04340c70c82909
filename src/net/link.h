#pragma once

#include <memory>
#include <optional>

#include "net/frame.h"
#include "net/socket.h"

namespace covey::net {

/// An ordered stream of frames to and from one peer. No method blocks.
class Link {
 public:
  virtual ~Link() = default;

  /// True once the whole frame is on its way. After false, the next call must offer the same frame.
  virtual bool write(const FrameHeader& header, const std::byte* payload) = 0;

  /// The next frame's header, whose length is within the limit; null if it has not come yet.
  virtual const FrameHeader* peek() = 0;
  /// The payload of that frame once all of it is here. It is at `into`; or, if that is null, wherever it is cheapest,
  /// until pop(). After nothing, the next call must pass the same `into`.
  virtual std::optional<const std::byte*> payload(std::byte* into) = 0;
  virtual void pop() = 0;

  /// Before a sleep: what to poll for. Nothing if that has happened meanwhile.
  virtual std::optional<pollfd> arm(bool to_read, bool to_write) = 0;
  /// After the sleep, with what the poll returned.
  virtual void disarm(short events) = 0;

  /// Lets the peer read to the end of the stream.
  virtual void finish_writing() = 0;
  /// Whether a read or a write that made no progress never will.
  [[nodiscard]] virtual bool ended() const = 0;
  [[nodiscard]] virtual bool shares_memory() const = 0;
  /// Whether closing now could lose frames that were written.
  [[nodiscard]] virtual bool in_flight() const { return false; }
  [[nodiscard]] virtual double seconds_unanswered() const { return 0; }
};

std::unique_ptr<Link> make_tcp_link(Socket socket);

/// Both ends call this on one Unix socket; exactly one of them `creates` the memory.
std::unique_ptr<Link> make_shared_memory_link(Socket socket, bool creates, Deadline deadline);

}  // namespace covey::net
