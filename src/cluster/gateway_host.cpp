#include "cluster/gateway_host.h"

#include "base/text.h"
#include "cluster/host_session.h"
#include "group/discovery.h"
#include "net/gateway.h"

// launcher: the settings, and then heartbeats, some of which list the peers.
// gateway: where it listens, and then what has come of its dialling, as its own heartbeat.
namespace covey::cluster {
namespace {

using nlohmann::json;

void start(std::optional<net::Gateway>& gateway, const json& settings) {
  net::PortRange ports{settings.at("first_port"), settings.at("last_port")};
  if (ports.first == 0) ports = ports_from(get_variable);
  ports.except = settings.at("except");
  gateway.emplace(settings.at("address"), net::Secret{settings.at("key"), settings.at("tls")}).listen(ports);
  answer_session({{"port", gateway->port()},
                  {"ports", ports.first == 0 ? 0 : ports.last - ports.first + 1},
                  {"addresses", net::interface_addresses()},
                  {"launcher", split(get_variable("SSH_CONNECTION").value_or(" "), ' ').front()}});
}

std::vector<net::Gateway::Peer> peers_in(const json& request) {
  std::vector<net::Gateway::Peer> peers;
  for (const json& peer : request.at("peers"))
    peers.push_back({peer.at("address"), peer.at("name"), peer.at("endpoints")});
  return peers;
}

}  // namespace

int run_gateway_host() {
  LineReader requests{net::Fd(STDIN_FILENO)};
  std::optional<net::Gateway> gateway;
  double timeout = GroupOptions().timeout;
  json told;
  Deadline next_beat(0);
  for (auto heard = Clock::now(); requests.fd() >= 0 && seconds_since(heard) < 2 * timeout;) {
    std::array entry = {pollfd{.fd = requests.fd(), .events = POLLIN}};
    net::poll_for(entry, gateway && gateway->is_settled() ? 0.2 : 0.005);
    for (const std::string& line : requests.read()) {
      heard = Clock::now();
      const json request = json::parse(line);
      timeout = request.value("timeout", timeout);
      if (!gateway) start(gateway, request);
      if (gateway && request.contains("peers")) gateway->set_peers(peers_in(request));
    }
    if (!gateway) continue;
    json diallings = json::object();
    for (const auto& [address, one] : gateway->diallings()) diallings[address] = {one.endpoint, one.problem};
    if (diallings == told && !next_beat.passed()) continue;
    answer_session({{"diallings", told = diallings}});
    next_beat = Deadline(std::min(1.0, timeout / 10));
  }
  std::_Exit(0);  // A thread may be in the middle of a slow dial.
}

}  // namespace covey::cluster
