#include "cluster/launch_gateways.h"

#include <thread>

#include "base/listing.h"
#include "base/log.h"
#include "cluster/hosts.h"
#include "net/doors.h"

namespace covey::cluster {
namespace {

using nlohmann::json;
using Dialling = net::Gateway::Dialling;

constexpr double kLoginSeconds = 10;
constexpr double kDiallingSeconds = 6;

template <class Host>
Dialling dialling(const Host* from, const Host* to) {
  return from->diallings.contains(to->peer.address) ? from->diallings.at(to->peer.address) : Dialling();
}

template <class Host>
bool are_linked(const Host* one, const Host* other) {
  return !dialling(one, other).endpoint.empty() || !dialling(other, one).endpoint.empty();
}

}  // namespace

LaunchGateways::LaunchGateways(const Launch& job, const LaunchPlacement& placement, GroupOptions settings)
    : job_(job), settings_(std::move(settings)) {
  hosts_[""];
  for (int member = 0; member < placement.members(); ++member) ++hosts_[placement.host_of(member)].members;
  for (auto& [name, host] : hosts_)
    host.peer = {.address = placement.gateway_of(name), .name = name.empty() ? net::host_name() : name};
  for (const auto& [name, endpoint] : job.announced) {
    if (!hosts_.contains(name)) fail("--announce names ", name, ", which is not among the hosts");
  }
}

void LaunchGateways::start(const std::string& name, Host& host) const {
  host.session = std::make_unique<HostSession>(name, "gateway", settings_.timeout);
  host.heard = Clock::now();
  host.session->ask({{"address", host.peer.address},
                     {"key", settings_.key},
                     {"tls", settings_.tls},
                     {"timeout", std::max(settings_.timeout, kLoginSeconds / 2)},
                     {"first_port", settings_.first_port},
                     {"last_port", settings_.last_port},
                     {"except", job_.port > 0 ? job_.port : -1}});
}

// The first is the name by which workers without gateways call that host, unless another has been announced.
std::vector<std::string> LaunchGateways::endpoints_of(const std::string& name, const Host& host) const {
  const int port = host.facts.at("port");
  std::vector<std::string> endpoints;
  const auto add = [&](const net::Endpoint& endpoint) {
    if (!endpoint.host.empty() && std::ranges::count(endpoints, endpoint.text()) == 0)
      endpoints.push_back(endpoint.text());
  };
  if (job_.announced.contains(name)) add(net::parse_endpoint(job_.announced.at(name), "--announce", port));
  add({host.network_name, port});
  for (const auto& [other_name, other] : hosts_) {
    if (name.empty() && !other_name.empty() && other.facts.is_object()) add({other.facts.at("launcher"), port});
  }
  for (const std::string address : host.facts.at("addresses")) add({address, port});
  return endpoints;
}

void LaunchGateways::tell_peers() {
  json peers = json::array();
  for (auto& [name, host] : hosts_) {
    if (!host.facts.is_object()) return;
    host.peer.endpoints = endpoints_of(name, host);
    peers.push_back({{"address", host.peer.address}, {"name", host.peer.name}, {"endpoints", host.peer.endpoints}});
  }
  for (const auto& [name, host] : hosts_) host.session->ask({{"peers", peers}});
}

void LaunchGateways::attend() {
  constexpr double kRestartSeconds = 1;
  const bool beats = next_beat_.passed();
  if (beats) next_beat_ = Deadline(std::min(1.0, settings_.timeout / 10));
  bool has_news = false;
  for (auto& [name, host] : hosts_) {
    while (const auto reply = host.session->answer(Deadline(0))) {
      host.heard = Clock::now();
      if (reply->contains("port")) host.facts = *reply, has_news = true;
      const json diallings = reply->value("diallings", json::object());
      for (const auto& [address, one] : diallings.items()) host.diallings[address] = {one.at(0), one.at(1)};
    }
    const double patience = host.session->status() ? kRestartSeconds : std::max(2 * settings_.timeout, kLoginSeconds);
    if (host.facts.is_object() && seconds_since(host.heard) > patience) start(name, host);
    if (beats) host.session->ask(json::object());
  }
  if (has_news) tell_peers();
}

// The launcher's host is called for its store, even if it has no members.
std::vector<LaunchGateways::Pair> LaunchGateways::calls_needed() const {
  std::vector<Pair> calls;
  for (const auto& [caller_name, caller] : hosts_) {
    for (const auto& [name, called] : hosts_) {
      if (&caller != &called && caller.members > 0 && (called.members > 0 || job_.min_workers > 0))
        calls.emplace_back(&caller, &called);
    }
  }
  return calls;
}

// A member listens on one port, or on three in an elastic job. The rendezvous and the store take one each.
bool LaunchGateways::has_few_ports() const {
  return std::ranges::any_of(hosts_, [&](const auto& entry) {
    const int ports = entry.second.facts.at("ports");
    return ports > 0 && ports < (job_.min_workers > 0 ? 3 * entry.second.members + 2 : entry.second.members + 1);
  });
}

void LaunchGateways::begin() {
  if (calls_needed().empty()) return end();
  for (auto& [name, host] : hosts_) start(name, host);
  for (auto& [name, host] : hosts_) host.network_name = name.empty() ? net::host_name() : network_name(name);
}

Routing LaunchGateways::survey(const net::Interrupt& interrupt) {
  const auto wait_until = [&](double seconds, const auto& is_over) {
    for (const Deadline deadline(seconds); !is_over() && !deadline.passed(); attend()) {
      interrupt();
      std::this_thread::sleep_for(Seconds(0.002));
    }
  };
  const auto all_hosts = [&](const auto& test) {
    return std::ranges::all_of(hosts_, [&](const auto& entry) { return test(entry.second); });
  };
  const std::vector<Pair> calls = calls_needed();
  if (calls.empty()) return {};
  wait_until(kLoginSeconds, [&] {
    return all_hosts([](const Host& host) { return host.facts.is_object() || host.session->status(); });
  });
  // The shepherds will find the same fault with a host that does not answer, and the supervisor reports it.
  if (!all_hosts([](const Host& host) { return host.facts.is_object(); })) return end(), Routing();

  const auto is_plain = [&] {
    return job_.announced.empty() && !has_few_ports() && std::ranges::all_of(calls, [](const Pair& call) {
             return dialling(call.first, call.second).endpoint == call.second->peer.endpoints.front();
           });
  };
  const auto is_settled = [&](const Host& host) {
    return host.diallings.size() + 1 == hosts_.size() && std::ranges::none_of(host.diallings, [](const auto& entry) {
             return entry.second.endpoint.empty() && entry.second.problem.empty();
           });
  };
  wait_until(kDiallingSeconds, [&] { return is_plain() || all_hosts(is_settled); });
  if (is_plain()) return end(), Routing();
  return explain_routes();
}

Routing LaunchGateways::explain_routes() const {
  Routing routing{.uses_gateways = true, .has_few_ports = has_few_ports()};
  std::vector<std::string> relayed;
  const std::vector<Pair> calls = calls_needed();
  for (const auto& [from, to] : calls) {
    routing.has_closed_host = routing.has_closed_host || dialling(from, to).endpoint.empty();
    const bool is_mirror = from->peer.name > to->peer.name && std::ranges::count(calls, Pair(to, from)) > 0;
    if (is_mirror || are_linked(from, to)) continue;
    const auto relay = std::ranges::find_if(hosts_, [one = from, other = to](const auto& entry) {
      return are_linked(one, &entry.second) && are_linked(other, &entry.second);
    });
    if (relay != hosts_.end()) {
      relayed.push_back(cat(from->peer.name, " and ", to->peer.name, " through ", relay->second.peer.name));
    } else if (!std::exchange(routing.is_broken, true)) {
      log(from->peer.name, " and ", to->peer.name, " cannot connect: ", dialling(from, to).problem, ", and ",
          dialling(to, from).problem,
          settings_.first_port > 0 ? "; let that TCP port in at one of them"
                                   : "; let one TCP port in at one of them, and name it, as in COVEY_PORTS=29500");
    }
  }
  constexpr std::size_t kMaxNamed = 6;
  if (!relayed.empty()) {
    log("some hosts accept no connection, and so talk through another, which is slower: ", some_of(relayed, kMaxNamed));
  }
  return routing;
}

}  // namespace covey::cluster
