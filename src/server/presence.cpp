#include "server/presence.h"

#include "base/bytes.h"
#include "group/communicator.h"
#include "group/discovery.h"
#include "group/on_rank.h"
#include "net/doors.h"

namespace covey::server {

Presence& Presence::of(const Group& group) {
  net::ProgressEngine& engine = group.communicator()->engine();
  if (!engine.extension) engine.extension = std::make_unique<Presence>(engine);
  return static_cast<Presence&>(*engine.extension);
}

std::vector<Endpoint> Presence::servers_apart() {
  std::vector<Endpoint> servers;
  for (const std::string& text : engine_.settings().servers) {
    GroupOptions parsed;
    set_endpoint(text, cat("server ", servers.size()), parsed);
    servers.push_back({parsed.address, parsed.port, engine_.settings().shared_memory,
                       cat("server ", servers.size(), " (", trim(text), ")")});
  }
  // Each server gets its own client, so that those that are up get heartbeats while another one starts.
  while (attending_.size() < servers.size()) {
    const auto client = connect(std::span(servers).subspan(attending_.size(), 1), true);
    const std::string name = Writer().put_text(engine_.name(engine_.rank())).bytes();
    client->ask_all([&](int) { return make_message(Kind::open).with_text(name); }, "a call to a server");
    attending_.push_back(client);
  }
  return servers;
}

Server::Settings Presence::settings_for(int port) const {
  const net::ProgressEngine::Settings& job = engine_.settings();
  return {.key = job.key,
          .ports = port == 0 ? job.ports : net::PortRange{port, port},
          .timeout = job.timeout,
          .tls = job.tls};
}

Endpoint Presence::endpoint_in(const Group& group, int rank, int port, const std::string& role) {
  const Communicator& communicator = *group.communicator();
  const std::vector<std::string> hosts = net::addresses_to_try(
      {communicator.engine().address_of(communicator.job_rank(rank)), on_rank(group, rank, net::own_gateway)});
  return {hosts.front(), port, communicator.shares_memory_with(rank), cat(role, " in ", communicator.name(rank))};
}

std::vector<Endpoint> Presence::servers_beside(const Group& group, std::span<const int> ranks) {
  if (!own_ && std::ranges::count(ranks, group.rank()) > 0) own_ = std::make_unique<Server>(settings_for(0));
  std::array port = {own_ ? own_->port() : 0};
  std::vector<int> ports(group.size());
  group.all_gather(port, ports);
  std::vector<Endpoint> servers;
  for (const int rank : ranks) servers.push_back(endpoint_in(group, rank, ports[rank], "the server"));
  return servers;
}

int Presence::host(std::shared_ptr<Table> table, int port) {
  std::erase_if(chiefs_, [](const auto& server) { return server->attendance().present == 0; });
  Server::Settings settings = settings_for(port);
  settings.only_table = std::move(table);
  return chiefs_.emplace_back(std::make_unique<Server>(std::move(settings)))->port();
}

std::shared_ptr<Client> Presence::connect(std::span<const Endpoint> servers, bool shares_fate) {
  std::erase_if(clients_, [](const auto& client) { return client.expired(); });
  auto client = std::make_shared<Client>(engine_, servers, shares_fate);
  clients_.push_back(client);
  return client;
}

void Presence::close(Ending ending) {
  for (const auto& weak : clients_) {
    if (const auto client = weak.lock()) client->close(ending != Ending::own_fault);
  }
  const auto linger = [](Server& server) {
    while (server.attendance().present > 0) server.attendance(1);
  };
  if (own_ && ending == Ending::orderly) linger(*own_);
  for (const auto& chief : chiefs_) {
    if (ending != Ending::own_fault) linger(*chief);
  }
  own_.reset();
  chiefs_.clear();
}

}  // namespace covey::server
