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

  /// Returns true once the whole frame has been handed over. After false, the next call must pass the same frame.
  virtual bool write(const FrameHeader& header, const std::byte* payload) = 0;

  /// Returns the next frame's header, with its length checked, or null if it has not arrived yet.
  virtual const FrameHeader* peek() = 0;
  /// Returns that frame's payload once all of it has arrived. The payload is copied to `into`; if `into` is null, it
  /// stays in the link's own buffer until pop(). After an empty result, the next call must pass the same `into`.
  virtual std::optional<const std::byte*> payload(std::byte* into) = 0;
  virtual void pop() = 0;

  /// Call this before sleeping. It returns what to poll for, or nothing if the link is ready already.
  virtual std::optional<pollfd> arm(bool to_read, bool to_write) = 0;
  /// Call this after sleeping, with the events that poll() returned.
  virtual void disarm(short events) = 0;

  /// Lets the peer read to the end of the stream.
  virtual void finish_writing() = 0;
  /// Whether the connection has ended, so that a read or write that made no progress never will.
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
