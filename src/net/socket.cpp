#include "net/socket.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>

#include <array>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <system_error>

#include "base/bytes.h"
#include "base/text.h"
#include "net/doors.h"

namespace covey::net {
namespace {

void set_option(int fd, int level, int name, int value) { setsockopt(fd, level, name, &value, sizeof value); }

Fd open_socket(int family) { return Fd(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)); }

[[noreturn]] void fail_connection(int error) { throw ConnectionError(std::generic_category().message(error)); }

bool wait_for(int fd, short events, Deadline deadline, const Interrupt& interrupt = {}) {
  std::array entry = {pollfd{.fd = fd, .events = events}};
  while (!poll_for(entry, deadline.within(0.1).seconds_left())) {
    if (interrupt) interrupt();
    if (deadline.passed()) return false;
  }
  return true;
}

std::optional<std::size_t> outcome(ssize_t result) {
  if (result > 0) return static_cast<std::size_t>(result);
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  return std::nullopt;
}

struct DescriptorSpace {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> bytes{};

  void attach(msghdr& message) {
    message.msg_control = bytes.data();
    message.msg_controllen = bytes.size();
  }
};

Socket bind_in_range(const Address& address, PortRange ports, bool listening, bool shares) {
  for (int port = ports.first; port <= ports.last; ++port) {
    if (port == ports.except) continue;
    Fd fd = open_socket(address.family());
    if (!fd) fail_errno("cannot open a socket");
    const Address local = address.family() == AF_UNIX ? address : address.with_port(port);
    set_option(fd.get(), SOL_SOCKET, SO_REUSEADDR, shares ? 1 : 0);
    if (address.family() == AF_INET6) set_option(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(fd.get(), local.raw(), local.length) == 0 && (!listening || ::listen(fd.get(), SOMAXCONN) == 0)) {
      set_option(fd.get(), SOL_SOCKET, SO_REUSEADDR, 1);
      return Socket(std::move(fd));
    }
    if (errno != EADDRINUSE) fail_errno("cannot listen on " + local.text());
  }
  return {};
}

}  // namespace

// A port that is bound already may be another task's, or only have connections that are winding down.
Socket Socket::reserve(const Address& address, PortRange ports) {
  Socket alone = bind_in_range(address, ports, false, false);
  return alone ? std::move(alone) : bind_in_range(address, ports, false, true);
}

Socket Socket::listen(const Address& address, PortRange ports) { return bind_in_range(address, ports, true, true); }

Socket Socket::connect(const Address& address, Deadline deadline) {
  if (is_gateway_address(address.host())) return connect_through_gateway(address, deadline);
  Fd fd = open_socket(address.family());
  if (!fd) fail_connection(errno);
  // Our outgoing port must not keep a rank of this host from listening there.
  set_option(fd.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (::connect(fd.get(), address.raw(), address.length) != 0) {
    if (errno != EINPROGRESS) fail_connection(errno);
    if (!wait_for(fd.get(), POLLOUT, deadline)) fail_connection(ETIMEDOUT);
    int error = 0;
    socklen_t length = sizeof error;
    getsockopt(fd.get(), SOL_SOCKET, SO_ERROR, &error, &length);
    if (error != 0) fail_connection(error);
  }
  set_option(fd.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  return Socket(std::move(fd));
}

Socket Socket::accept() const {
  Fd accepted(accept4(fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!accepted && errno == EOPNOTSUPP) return receive_connection(*this);  // This listener is a door.
  if (!accepted && (errno == EMFILE || errno == ENFILE)) fail_errno("cannot accept a connection (raise ulimit -n)");
  if (accepted) set_option(accepted.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  return Socket(std::move(accepted));
}

void Socket::secure(std::unique_ptr<Tls> tls, Deadline deadline) {
  begin_tls(std::move(tls));
  while (!tls_->shake_hands()) {
    if (!wait_for(fd(), POLLIN, deadline)) fail_connection(ETIMEDOUT);
  }
}

std::optional<std::size_t> Socket::send_some(std::string_view first, std::string_view second, int descriptor) const {
  if (tls_) return tls_->send_some(first, second);
  std::array parts = {iovec{const_cast<char*>(first.data()), first.size()},
                      iovec{const_cast<char*>(second.data()), second.size()}};
  msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  DescriptorSpace space;
  if (descriptor >= 0) {
    space.attach(message);
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(sizeof descriptor);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
  }
  return outcome(sendmsg(fd(), &message, MSG_NOSIGNAL));
}

std::optional<std::size_t> Socket::receive_some(void* into, std::size_t size, std::deque<Fd>* descriptors) const {
  if (tls_) return tls_->receive_some(into, size);
  if (descriptors == nullptr) return outcome(recv(fd(), into, size, 0));
  iovec part{into, size};
  msghdr message{.msg_iov = &part, .msg_iovlen = 1};
  DescriptorSpace space;
  space.attach(message);
  const auto received = outcome(recvmsg(fd(), &message, MSG_CMSG_CLOEXEC));
  const cmsghdr* header = received.value_or(0) > 0 ? CMSG_FIRSTHDR(&message) : nullptr;
  if (header != nullptr && header->cmsg_type == SCM_RIGHTS) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(header), sizeof descriptor);
    descriptors->emplace_back(descriptor);
  }
  return received;
}

void Socket::send_all(std::string_view bytes, Deadline deadline, int descriptor) const {
  while (!bytes.empty()) {
    if (!wait_for(fd(), POLLOUT, deadline)) fail_connection(ETIMEDOUT);
    const auto sent = send_some(bytes, {}, descriptor);
    if (!sent) fail_connection(ECONNRESET);
    if (*sent > 0) descriptor = -1;
    bytes.remove_prefix(*sent);
  }
}

std::string Socket::receive_all(std::size_t size, Deadline deadline, std::deque<Fd>* descriptors) const {
  std::string bytes(size, '\0');
  for (std::size_t filled = 0; filled < size;) {
    if (!wait_readable(deadline)) fail_connection(ETIMEDOUT);
    const auto received = receive_some(bytes.data() + filled, size - filled, descriptors);
    if (!received) fail_connection(ECONNRESET);
    filled += *received;
  }
  return bytes;
}

void Socket::send_message(std::string_view bytes, Deadline deadline) const {
  send_all(Writer().put_text(bytes).bytes(), deadline);
}

std::string Socket::receive_message(std::size_t limit, Deadline deadline) const {
  const auto size = Reader(receive_all(sizeof(std::uint32_t), deadline)).get<std::uint32_t>();
  if (size > limit) fail("a peer announced a message of ", size, " bytes; the limit is ", limit);
  return receive_all(size, deadline);
}

bool Socket::wait_readable(Deadline deadline, const Interrupt& interrupt) const {
  return has_buffered() || wait_for(fd(), POLLIN, deadline, interrupt);
}

bool Socket::has_unacknowledged() const {
  int bytes = 0;
  return ioctl(fd(), SIOCOUTQ, &bytes) == 0 && bytes > 0;
}

double Socket::seconds_unanswered() const {
  tcp_info info{};
  socklen_t length = sizeof info;
  if (getsockopt(fd(), IPPROTO_TCP, TCP_INFO, &info, &length) != 0 || info.tcpi_retransmits == 0) return 0;
  // The wait doubles with each try, so the tries so far took about as long as the coming one. The last
  // acknowledgement alone would also count the time for which the connection was idle.
  constexpr int kTriesBeforeCap = 8;
  const double silent = info.tcpi_last_ack_recv / 1e3;
  return info.tcpi_retransmits > kTriesBeforeCap ? silent : std::min(silent, info.tcpi_rto / 1e6);
}

Address Socket::local_address() const {
  Address address;
  if (getsockname(fd(), address.raw(), &address.length) != 0) fail_connection(errno);
  return address;
}

Address Socket::peer_address() const {
  Address address;
  if (getpeername(fd(), address.raw(), &address.length) != 0) fail_connection(errno);
  return address;
}

bool poll_for(std::span<pollfd> descriptors, double seconds) {
  return poll(descriptors.data(), descriptors.size(), static_cast<int>(std::ceil(seconds * 1e3))) > 0;
}

Waker::Waker() : fd_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  if (!fd_) fail_errno("cannot make an event descriptor");
}

void Waker::wake() const { eventfd_write(fd_.get(), 1); }

void Waker::reset() const {
  eventfd_t count = 0;
  eventfd_read(fd_.get(), &count);
}

}  // namespace covey::net
