#pragma once

#include <string>
#include <vector>

#include "net/socket.h"

/// How a process uses its host's Gateway. A *gateway address* looks like an IPv6 address and names a host, wherever
/// that is. Socket::connect() asks the gateway for a connection to such an address, and a listener takes such
/// connections through a *door*, which is a second listener. Both ends get a plain TCP socket.
namespace covey::net {

/// Holds the gateway address of a worker's own host, if its launcher has started a gateway.
constexpr const char* kGatewayVariable = "COVEY_GATEWAY";
/// Holds NAME=ADDRESS: the launcher's MASTER_ADDR, which other frameworks need as it is, and that host's gateway
/// address.
constexpr const char* kMasterGatewayVariable = "COVEY_MASTER_GATEWAY";

/// The same name always gives the same address.
std::string gateway_address_of(std::string_view name);
bool is_gateway_address(std::string_view host);
/// Returns an empty string if this process has no gateway.
std::string own_gateway();

/// Returns this host's addresses as its peers should be told them.
std::vector<std::string> announced_addresses();
/// Returns those of a peer's addresses that this process should try.
std::vector<std::string> addresses_to_try(std::vector<std::string> announced);

/// Listens on the first free port of `ports`, and at its door if there is a `gateway`. The first listener is the TCP
/// one. Returns none if no port is free.
std::vector<Socket> listen_for_peers(bool on_loopback, PortRange ports, const std::string& gateway = own_gateway());

Socket connect_through_gateway(const Address& address, Deadline deadline);
/// Returns an empty socket if no connection waits at the door.
Socket receive_connection(const Socket& door);
/// Whether any connection of this process has passed through a third host.
bool uses_relay();

/// The gateway's side of these.
Address request_address_of(const std::string& gateway);
/// Throws the same error as a connection to a port on which nothing listens.
Socket find_door(const std::string& gateway, int port);
void pass_connection(const Socket& receiver, const Socket& connection, bool is_relayed, Deadline deadline);

/// Messages of gateways are no longer than this.
constexpr std::size_t kMaxGatewayMessageBytes = 8192;

}  // namespace covey::net
