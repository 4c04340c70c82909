#pragma once

#include <poll.h>

#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/time.h"
#include "net/address.h"
#include "net/errors.h"
#include "net/fd.h"
#include "net/tls.h"

namespace covey::net {

/// Called about ten times a second during a wait. It ends the wait by throwing.
using Interrupt = std::function<void()>;

struct PortRange {
  int first = 0;  ///< 0: any free port.
  int last = 0;
  int except = -1;
};

/// A non-blocking stream socket.
class Socket {
 public:
  Socket() = default;
  explicit Socket(Fd fd) : fd_(std::move(fd)) {}

  /// Returns a socket that is bound to the range's first free port but not listening, or an empty one if none is free.
  static Socket reserve(const Address& address, PortRange ports);
  /// Like reserve(), and listening.
  static Socket listen(const Address& address, PortRange ports = {});
  static Socket connect(const Address& address, Deadline deadline);
  /// Returns an empty socket if no connection is waiting.
  [[nodiscard]] Socket accept() const;

  /// These send all further bytes through `tls` once its handshake is complete. secure() also waits for the handshake.
  void begin_tls(std::unique_ptr<Tls> tls) { tls_ = std::move(tls); }
  void secure(std::unique_ptr<Tls> tls, Deadline deadline);
  [[nodiscard]] Tls* tls() const { return tls_.get(); }
  /// Whether a receive would get bytes that poll() cannot see.
  [[nodiscard]] bool has_buffered() const { return tls_ && tls_->has_buffered(); }

  /// These return the bytes moved, 0 when the call would block, and nothing once the connection has ended.
  /// Unix sockets can carry a descriptor along.
  [[nodiscard]] std::optional<std::size_t> send_some(std::string_view first, std::string_view second = {},
                                                     int descriptor = -1) const;
  [[nodiscard]] std::optional<std::size_t> receive_some(void* into, std::size_t size,
                                                        std::deque<Fd>* descriptors = nullptr) const;

  /// These block, so they are for use while a job starts.
  void send_all(std::string_view bytes, Deadline deadline, int descriptor = -1) const;
  std::string receive_all(std::size_t size, Deadline deadline, std::deque<Fd>* descriptors = nullptr) const;
  void send_message(std::string_view bytes, Deadline deadline) const;
  [[nodiscard]] std::string receive_message(std::size_t limit, Deadline deadline) const;
  /// Returns false if the deadline passes first.
  [[nodiscard]] bool wait_readable(Deadline deadline, const Interrupt& interrupt = {}) const;

  void finish_writing() const { shutdown(fd(), SHUT_WR); }
  /// Whether the peer's host has yet to acknowledge bytes that were sent.
  [[nodiscard]] bool has_unacknowledged() const;
  /// Returns for how long TCP has been retransmitting without any acknowledgement.
  [[nodiscard]] double seconds_unanswered() const;

  [[nodiscard]] Address local_address() const;
  [[nodiscard]] Address peer_address() const;
  [[nodiscard]] int fd() const { return fd_.get(); }
  explicit operator bool() const { return static_cast<bool>(fd_); }

 private:
  Fd fd_;
  std::unique_ptr<Tls> tls_;
};

/// Sleeps until a descriptor is ready, a signal comes or `seconds` pass. True if one is ready.
bool poll_for(std::span<pollfd> descriptors, double seconds);

/// Lets one thread end another's poll_for().
class Waker {
 public:
  Waker();
  void wake() const;
  void reset() const;
  [[nodiscard]] pollfd entry() const { return {.fd = fd_.get(), .events = POLLIN}; }

 private:
  Fd fd_;
};

}  // namespace covey::net
