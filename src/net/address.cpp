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

std::string Address::text() const {
  std::string numeric = host();
  if (family() == AF_UNIX) return numeric;
  return numeric.find(':') == std::string::npos ? cat(numeric, ":", port()) : cat("[", numeric, "]:", port());
}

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
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) fail_errno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, &freeifaddrs);
  std::vector<std::string> addresses;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    if (entry->ifa_addr->sa_family != AF_INET && entry->ifa_addr->sa_family != AF_INET6) continue;
    const Address address = from_raw(entry->ifa_addr);
    const std::string numeric = address.host();
    // A link-local address needs the caller's own interface name, which only the caller knows.
    if (!address.is_loopback() && !numeric.starts_with("fe80:")) addresses.push_back(numeric);
  }
  return addresses;
}

std::string host_name() {
  std::array<char, 256> name{};
  if (gethostname(name.data(), name.size() - 1) != 0) fail_errno("cannot read the host's name");
  return name.data();
}

}  // namespace covey::net
