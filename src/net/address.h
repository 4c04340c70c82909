#pragma once

#include <sys/socket.h>

#include <string>
#include <string_view>
#include <vector>

namespace covey::net {

constexpr const char* kLoopback = "127.0.0.1";

/// An IPv4, IPv6 or abstract Unix socket address.
struct Address {
  sockaddr_storage storage{};
  socklen_t length = sizeof(sockaddr_storage);

  /// A name with no file behind it, which only this host's network namespace can reach.
  static Address abstract(std::string_view name);
  /// Every interface, in both families where the host has IPv6.
  static Address any();

  [[nodiscard]] int family() const { return storage.ss_family; }
  [[nodiscard]] const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&storage); }
  [[nodiscard]] sockaddr* raw() { return reinterpret_cast<sockaddr*>(&storage); }
  [[nodiscard]] std::string host() const;
  [[nodiscard]] int port() const;
  [[nodiscard]] Address with_port(int port) const;
  [[nodiscard]] bool is_loopback() const;
  [[nodiscard]] std::string text() const;
};

/// Throws when the name has no address.
std::vector<Address> resolve(const std::string& host, int port);

/// This host's addresses that another host might reach, as numbers.
std::vector<std::string> interface_addresses();

/// The name of the interface that has this address; empty if none has.
std::string interface_with(const std::string& address);

std::string host_name();

struct Endpoint {
  std::string host;
  int port = 0;

  /// "HOST:PORT", or "[ADDRESS]:PORT" for IPv6.
  [[nodiscard]] std::string text() const;
};

/// `source` names the text in errors. With a `default_port`, the port may be left out.
Endpoint parse_endpoint(std::string_view text, const std::string& source, int default_port = 0);

}  // namespace covey::net
