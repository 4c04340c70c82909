#include "net/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/un.h>

#include <array>
#include <cstring>
#include <memory>

#include "base/text.h"
#include "net/fd.h"

namespace covey::net {
namespace {

Address from_raw(const sockaddr* raw) {
  Address address;
  address.length = raw->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::memcpy(&address.storage, raw, address.length);
  return address;
}

// The port lies at the same place in both families.
constexpr std::size_t kPortOffset = offsetof(sockaddr_in, sin_port);
static_assert(kPortOffset == offsetof(sockaddr_in6, sin6_port));

std::vector<std::pair<std::string, Address>> interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) fail_errno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, &freeifaddrs);
  std::vector<std::pair<std::string, Address>> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    if (entry->ifa_addr->sa_family == AF_INET || entry->ifa_addr->sa_family == AF_INET6)
      found.emplace_back(entry->ifa_name, from_raw(entry->ifa_addr));
  }
  return found;
}

}  // namespace

Address Address::abstract(std::string_view name) {
  sockaddr_un raw{.sun_family = AF_UNIX};
  const std::size_t length = name.copy(&raw.sun_path[1], sizeof raw.sun_path - 1);
  Address address{.length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length)};
  std::memcpy(&address.storage, &raw, sizeof raw);
  return address;
}

Address Address::any() {
  const Fd probe(socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
  return resolve(probe ? "::" : "0.0.0.0", 0).front();
}

std::string Address::host() const {
  std::array<char, NI_MAXHOST> buffer{};
  if (family() == AF_UNIX ||
      getnameinfo(raw(), length, buffer.data(), buffer.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
    return "this host";
  }
  std::string_view numeric = buffer.data();
  constexpr std::string_view kMapped = "::ffff:";  // How a dual-stack listener sees an IPv4 caller.
  if (numeric.starts_with(kMapped) && numeric.find('.') != std::string_view::npos)
    numeric.remove_prefix(kMapped.size());
  return std::string(numeric);
}

int Address::port() const {
  std::uint16_t port = 0;
  std::memcpy(&port, reinterpret_cast<const char*>(&storage) + kPortOffset, sizeof port);
  return ntohs(port);
}

Address Address::with_port(int port) const {
  Address address = *this;
  const std::uint16_t value = htons(static_cast<std::uint16_t>(port));
  std::memcpy(reinterpret_cast<char*>(&address.storage) + kPortOffset, &value, sizeof value);
  return address;
}

bool Address::is_loopback() const {
  std::string numeric = host();
  return numeric.starts_with("127.") || numeric == "::1";
}

std::string Address::text() const { return family() == AF_UNIX ? host() : Endpoint{host(), port()}.text(); }

std::vector<Address> resolve(const std::string& host, int port) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &first); error != 0) {
    fail("cannot resolve '", host, "': ", gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, &freeaddrinfo);
  std::vector<Address> addresses;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    addresses.push_back(from_raw(entry->ai_addr).with_port(port));
  }
  return addresses;
}

std::vector<std::string> interface_addresses() {
  std::vector<std::string> addresses;
  for (const auto& [name, address] : interfaces()) {
    // A link-local address needs the caller's own interface name, which only the caller knows.
    if (!address.is_loopback() && !address.host().starts_with("fe80:")) addresses.push_back(address.host());
  }
  return addresses;
}

std::string interface_with(const std::string& address) {
  for (const auto& [name, own] : interfaces()) {
    if (own.host() == address) return name;
  }
  return "";
}

std::string Endpoint::text() const {
  return host.find(':') == std::string::npos ? cat(host, ":", port) : cat("[", host, "]:", port);
}

Endpoint parse_endpoint(std::string_view text, const std::string& source, int default_port) {
  constexpr int kMaxPort = 65535;
  text = trim(text);
  const auto colon = text.ends_with(']') ? std::string_view::npos : text.rfind(':');
  const bool has_port = colon != std::string_view::npos;
  std::string_view host = text.substr(0, colon);
  if ((!has_port && default_port == 0) || host.empty() || (host.find(':') < host.size() && !host.starts_with('[')))
    fail(source, " is '", text, "'; it must be HOST:PORT, or [ADDRESS]:PORT for IPv6");
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const int port = has_port ? parse_number<int>(text.substr(colon + 1)).value_or(0) : default_port;
  if (port < 1 || port > kMaxPort)
    fail("the port of ", source, " is '", text.substr(colon + 1), "'; it must be a number from 1 to ", kMaxPort);
  return {std::string(host), port};
}

std::string host_name() {
  std::array<char, 256> name{};
  if (gethostname(name.data(), name.size() - 1) != 0) fail_errno("cannot read the host's name");
  return name.data();
}

}  // namespace covey::net
