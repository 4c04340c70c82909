#include "group/probe.h"

#include <thread>

#include "base/elements.h"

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

}  // namespace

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
  std::vector<std::string> hosts = member.addresses;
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
