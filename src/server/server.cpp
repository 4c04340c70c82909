#include "server/server.h"

#include "base/bytes.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/termination.h"
#include "covey/serve.h"
#include "net/control.h"
#include "net/doors.h"
#include "net/handshake.h"

namespace covey::server {

Server::Server(Settings settings) : settings_(std::move(settings)) {
  const net::PortRange ports = settings_.ports;
  std::vector<net::Socket> listeners = net::listen_for_peers(settings_.key.empty(), ports);
  if (listeners.empty() && ports.first == ports.last)
    fail("port ", ports.first, " on ", net::host_name(), " is taken by another program or job; choose another port");
  if (listeners.empty()) fail("every port of COVEY_PORTS=", ports.first, "-", ports.last, " is taken");
  port_ = listeners[0].local_address().port();
  if (net::Socket local = net::Socket::listen(local_address(port_))) listeners.push_back(std::move(local));
  if (settings_.only_table) tables_[0] = settings_.only_table;
  acceptor_ = start_background_thread(
      [this, own = std::make_shared<std::vector<net::Socket>>(std::move(listeners))] { accept(std::move(*own)); });
  thread_ = start_background_thread([this] { run(); });
}

Server::~Server() {
  stopping_ = true;
  waker_.wake();
  acceptor_.join();
  thread_.join();
}

net::Address Server::local_address(int port) { return net::Address::abstract(cat("covey-server-", port)); }

void Server::accept(std::vector<net::Socket> listeners) {
  net::Acceptor acceptor(std::move(listeners), {settings_.key, settings_.tls}, {});
  while (!stopping_) {
    try {
      auto caller = acceptor.next(Deadline(0.1), {});
      if (!caller || caller->hello.purpose != net::Purpose::server) continue;
      const std::scoped_lock lock(mutex_);
      arrivals_.push_back(std::move(caller->socket));
      ++attendance_.present;
      attendance_.any_came = true;
      waker_.wake();
    } catch (const Error& error) {
      log("the server on port ", port_, ": ", error.what());
      std::this_thread::sleep_for(Seconds(1));
    }
  }
}

void Server::run() {
  std::vector<net::Channel*> channels;
  while (!stopping_) {
    channels.clear();
    for (Connection& connection : connections_) channels.push_back(&connection.guest.channel);
    net::Channel::attend(channels, waker_, settings_.timeout);
    for (Connection& connection : connections_) listen_to(connection);
    for (const auto& [id, table] : tables_) table->advance();
    const std::scoped_lock lock(mutex_);
    for (net::Socket& socket : std::exchange(arrivals_, {}))
      connections_.push_back({{net::Channel(std::move(socket))}});
    connections_.remove_if([&](const Connection& connection) {
      if (!connection.ending) return false;
      if (attendance_.fault.empty()) attendance_.fault = *connection.ending;
      --attendance_.present;
      changed_.notify_all();
      return true;
    });
    std::erase_if(tables_, [](const auto& entry) { return entry.second.use_count() == 1; });
  }
}

void Server::listen_to(Connection& connection) {
  Guest& guest = connection.guest;
  constexpr int kRequestsInARow = 8;
  try {
    for (int count = 0; count < kRequestsInARow; ++count) {
      auto request = guest.channel.receive();
      if (!request) break;
      if (kind_of(*request) == Kind::goodbye) return end(connection, "");
      connection.table ? connection.table->handle(guest, std::move(*request)) : open(connection, *request);
    }
    // Answers with state are twice as long as the half-precision chunks that the windows count.
    if (guest.channel.queued_bytes() > 4 * kMaxWindowBytes) fail("requests without reading their answers");
  } catch (const std::exception& error) {
    const std::string fault = cat(guest.name, " sent ", error.what());
    guest.channel.send(make_message(Kind::error).with_text(fault));
    return end(connection, fault);
  }
  if (guest.channel.ended()) {
    end(connection, guest.name + " has died, or its connection to a server was reset");
  } else if (guest.channel.is_silent(settings_.timeout)) {
    end(connection, cat(guest.name, " is frozen or cut off: a server heard no heartbeat for ", settings_.timeout,
                        " s (COVEY_TIMEOUT)"));
  }
}

void Server::open(Connection& connection, const Message& request) {
  constexpr std::size_t kMaxNameBytes = 300;
  if (kind_of(request) != Kind::open) fail("a request before it had a table");
  Reader reader(request.text());
  connection.guest.name = reader.get_text().substr(0, kMaxNameBytes);
  if (!reader.rest().empty()) {
    const Spec spec = Spec::decode(reader.rest());
    const int index = request.head.slot;
    if (index >= spec.servers || spec.survives_losses() != static_cast<bool>(settings_.only_table))
      fail("a strategy that this server is not for");
    auto table = settings_.only_table;
    if (!table && !tables_.contains(spec.id))
      tables_[spec.id] = std::make_shared<Table>(spec, index, settings_.timeout);
    if (!table) table = tables_[spec.id];
    table->admit(connection.guest, spec, index, request.head.number);
    connection.table = table;
  }
  connection.guest.channel.send(make_message(Kind::answer, {.id = request.head.id, .number = connection.guest.seat}));
}

void Server::end(Connection& connection, const std::string& fault) {
  connection.ending = fault;
  try {
    if (connection.table) connection.table->dismiss(connection.guest, fault);
  } catch (const Error& error) {
    log("the server on port ", port_, " was sent ", error.what());
  }
}

Server::Attendance Server::attendance(double seconds) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, Seconds(seconds), [&] { return attendance_.any_came && attendance_.present == 0; });
  return attendance_;
}

}  // namespace covey::server

void covey::serve(const GroupOptions& options, bool stay) {
  if (options.port == 0) fail("a server needs a port: give --port, or a TF_CONFIG whose cluster.ps lists this task");
  // SIGTERM must not end a server while its workers save their state.
  watch_for_sigterm();
  server::Server server(
      {.key = options.key, .ports = {options.port, options.port}, .timeout = options.timeout, .tls = options.tls});
  for (Deadline next_log(options.start_timeout);; std::this_thread::sleep_for(Seconds(0.02))) {
    const auto [present, any_came, fault] = server.attendance();
    if (options.interrupt) options.interrupt();
    if (present == 0 && !stay && !fault.empty()) throw PeerError(fault);
    if (present == 0 && (sigterm_received() || (any_came && !stay))) return;
    if (any_came || stay || !next_log.passed()) continue;
    log("the server on port ", options.port, " still waits for its first worker");
    next_log = Deadline(options.start_timeout);
  }
}
