#include "net/doors.h"

#include <atomic>
#include <system_error>

#include "base/bytes.h"
#include "base/digest.h"
#include "base/environment.h"

// process: the address, the port, the seconds.  gateway: a problem or none, and then the connection.
namespace covey::net {
namespace {

constexpr std::string_view kPrefix = "fdc0:7e79:";  // It lies among IPv6's unique local addresses.
constexpr char kDirect = 'd';
constexpr char kRelayed = 'r';

std::atomic<bool> has_used_relay = false;

Address door_address_of(const std::string& gateway, int port) {
  return Address::abstract(cat("covey-door-", gateway, "-", port));
}

Socket datagram_socket() { return Socket(Fd(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0))); }

}  // namespace

std::string gateway_address_of(std::string_view name) {
  const std::string digits = Sha256().add(name).hex();
  std::string address = cat(kPrefix, "1:1");
  for (std::size_t group = 0; group < 4; ++group) address += ":" + digits.substr(4 * group, 4);
  return resolve(address, 0).front().host();
}

bool is_gateway_address(std::string_view host) { return host.starts_with(kPrefix); }

std::string own_gateway() { return get_variable(kGatewayVariable).value_or(""); }

std::vector<std::string> announced_addresses() {
  std::vector<std::string> addresses = interface_addresses();
  if (std::string gateway = own_gateway(); !gateway.empty()) addresses.push_back(std::move(gateway));
  return addresses;
}

// A worker that was started by hand has no gateway, and so is reached as if there were none.
std::vector<std::string> addresses_to_try(std::vector<std::string> announced) {
  const bool both_have_one = !own_gateway().empty() && std::ranges::any_of(announced, is_gateway_address);
  std::erase_if(announced, [&](const std::string& host) { return is_gateway_address(host) != both_have_one; });
  return announced;
}

std::vector<Socket> listen_for_peers(bool on_loopback, PortRange ports, const std::string& gateway) {
  std::vector<Socket> listeners;
  Socket tcp = Socket::listen(on_loopback ? resolve(kLoopback, 0).front() : Address::any(), ports);
  if (!tcp) return listeners;
  const Address door = door_address_of(gateway, tcp.local_address().port());
  listeners.push_back(std::move(tcp));
  if (gateway.empty()) return listeners;
  if (bind(listeners.emplace_back(datagram_socket()).fd(), door.raw(), door.length) != 0)
    fail_errno("cannot listen to this host's gateway");
  return listeners;
}

Socket connect_through_gateway(const Address& address, Deadline deadline) {
  Socket gateway;
  try {
    gateway = Socket::connect(request_address_of(own_gateway()), deadline);
  } catch (const ConnectionError&) {
    throw ConnectionError("this host's gateway is not running");
  }
  gateway.send_message(Writer().put_text(address.host()).put(address.port()).put(deadline.seconds_left()).bytes(),
                       deadline);
  const Deadline with_reason(deadline.seconds_left() + 0.1);  // The gateway knows more than that time is up.
  if (const std::string problem = gateway.receive_message(kMaxGatewayMessageBytes, with_reason); !problem.empty())
    throw ConnectionError(problem);
  Socket connection = gateway.wait_readable(with_reason) ? receive_connection(gateway) : Socket();
  if (!connection) throw ConnectionError("this host's gateway does not answer");
  return connection;
}

Socket receive_connection(const Socket& door) {
  std::deque<Fd> descriptors;
  char route = 0;
  if (door.receive_some(&route, 1, &descriptors) != 1 || descriptors.empty()) return {};
  if (route == kRelayed) has_used_relay = true;
  return Socket(std::move(descriptors.front()));
}

bool uses_relay() { return has_used_relay; }

Address request_address_of(const std::string& gateway) { return Address::abstract("covey-gateway-" + gateway); }

Socket find_door(const std::string& gateway, int port) {
  const Address address = door_address_of(gateway, port);
  Socket door = datagram_socket();
  if (connect(door.fd(), address.raw(), address.length) != 0)
    throw ConnectionError(std::generic_category().message(errno));
  return door;
}

void pass_connection(const Socket& receiver, const Socket& connection, bool is_relayed, Deadline deadline) {
  receiver.send_all(std::string(1, is_relayed ? kRelayed : kDirect), deadline, connection.fd());
}

}  // namespace covey::net
