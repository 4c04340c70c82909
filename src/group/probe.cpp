#include "group/probe.h"

#include <netinet/in.h>

#include <filesystem>
#include <thread>

#include "base/elements.h"
#include "base/text.h"
#include "net/doors.h"

namespace covey {
namespace {

Reach probe(const net::Address& address) {
  constexpr double kSeconds = 0.5;
  const Deadline deadline(kSeconds);
  try {
    const net::Socket socket = net::Socket::connect(address, deadline);
    socket.send_all(std::string(4 * kKiB, '\0'), deadline);
    while (socket.has_unacknowledged() && !socket.wait_readable(Deadline(1e-3))) {
      if (deadline.passed()) return Reach::silent;
    }
    return Reach::answers;
  } catch (const net::ConnectionError& error) {
    return error.what() == std::generic_category().message(ECONNREFUSED) ? Reach::refuses : Reach::silent;
  }
}

bool listens_on(int fd, int port) {
  int listens = 0;
  socklen_t length = sizeof listens;
  if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length) != 0 || listens == 0) return false;
  sockaddr_in6 address{};  // An IPv4 address has its family and port in the same places.
  length = sizeof address;
  if (getsockname(fd, reinterpret_cast<sockaddr*>(&address), &length) != 0) return false;
  return (address.sin6_family == AF_INET || address.sin6_family == AF_INET6) && ntohs(address.sin6_port) == port;
}

}  // namespace

bool has_taken_port_of(const Member& other, const Member& own) {
  // Containers may share a host's name, and each have ports of their own.
  if (other.id == own.id || other.host != own.host || !std::ranges::is_permutation(other.addresses, own.addresses))
    return false;
  std::error_code no_listing;
  for (const std::filesystem::path& entry : std::filesystem::directory_iterator("/proc/self/fd", no_listing)) {
    if (listens_on(parse_number<int>(entry.filename().string()).value_or(-1), other.port)) return true;
  }
  return other.port == own.port;
}

bool server_answers(const std::string& endpoint, const net::Secret& secret) {
  const auto answers = [&](const net::Address& address) {
    try {
      return static_cast<bool>(net::dial(address, secret, {}, Deadline(0.5)));
    } catch (const Error&) {
      return false;
    }
  };
  try {
    const net::Endpoint server = net::parse_endpoint(endpoint, "a server");
    return std::ranges::any_of(net::resolve(server.host, server.port), answers);
  } catch (const Error&) {
    return false;
  }
}

Reach probe(const Member& member, const std::string& own_host) {
  std::vector<std::string> hosts = net::addresses_to_try(member.addresses);
  if (member.host == own_host || hosts.empty()) hosts.insert(hosts.begin(), net::kLoopback);
  Reach result = Reach::refuses;
  for (const std::string& host : hosts) {
    const Reach reach = probe(net::resolve(host, member.port).front());
    if (reach == Reach::answers) return reach;
    if (reach == Reach::silent) result = reach;
  }
  return result;
}

}  // namespace covey
