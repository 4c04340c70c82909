#include "store/embedded.h"

#include <system_error>

#include "base/bytes.h"
#include "base/log.h"
#include "base/parallel.h"
#include "net/control.h"

// request: verb, table, lease, key, expected, desired.  answer: a problem or none, and then what the verb returns.
namespace covey::store {
namespace {

enum class Verb : std::uint8_t { get, put, swap, list };

constexpr double kCallSeconds = 5;
constexpr double kTransferSeconds = 30;
constexpr double kIdleSeconds = 600;
constexpr double kMaxLeaseSeconds = 1e7;
constexpr std::size_t kMaxGuests = 8192;

void write_value(Writer& writer, const Value& value) {
  writer.put<std::uint8_t>(value.has_value());
  if (value) writer.put_text(*value);
}

Value read_value(Reader& reader) { return reader.get<std::uint8_t>() != 0 ? Value(reader.get_text()) : Value(); }

class Remote final : public Store {
 public:
  Remote(net::Endpoint server, net::Secret secret) : server_(std::move(server)), secret_(std::move(secret)) {}

  Value get(Table table, const std::string& key) override {
    const std::string answer = ask(Verb::get, table, key);
    Reader reader(answer);
    return read_value(reader);
  }

  void put(Table table, const std::string& key, const Value& value, double lease) override {
    ask(Verb::put, table, key, {}, value, lease);
  }

  bool swap(Table table, const std::string& key, const Value& expected, const Value& desired, double lease) override {
    // A retried swap fails if its first try succeeded, so finding the desired value counts as success.
    return ask(Verb::swap, table, key, expected, desired, lease) == "1" || (desired && get(table, key) == desired);
  }

  Listing list(Table table, const std::string& prefix) override {
    const std::string answer = ask(Verb::list, table, prefix);
    Listing records;
    for (Reader reader(answer); !reader.rest().empty();) {
      const std::string key = reader.get_text();
      records[key] = reader.get_text();
    }
    return records;
  }

  std::string own_address() override {
    const std::scoped_lock lock(mutex_);
    return own_address_;
  }

 private:
  std::string ask(Verb verb, Table table, const std::string& key, const Value& expected = {}, const Value& desired = {},
                  double lease = 0) {
    Writer request;
    request.put(verb).put(table).put(lease).put_text(key);
    write_value(request, expected);
    write_value(request, desired);
    const std::scoped_lock lock(mutex_);
    const std::string answer = exchange(request.bytes(), table == Table::blobs ? kTransferSeconds : kCallSeconds);
    Reader reader(answer);
    if (const std::string problem = reader.get_text(); !problem.empty()) throw Unavailable(problem);
    return std::string(reader.rest());
  }

  std::string exchange(const std::string& request, double seconds) {
    const std::string where = cat("the cluster's store at ", server_.text());
    for (bool may_be_stale = static_cast<bool>(socket_);; may_be_stale = false) {
      try {
        if (!socket_) dial();
        const Deadline deadline(seconds);
        socket_.send_message(request, deadline);
        return socket_.receive_message(kMaxListingBytes, deadline);
      } catch (const net::RefusedError& error) {
        throw net::RefusedError(cat(where, " cannot be used: ", error.what()));
      } catch (const Error& error) {
        socket_ = {};
        const bool may_be_firewall = error.what() == std::generic_category().message(ETIMEDOUT) ||
                                     error.what() == std::generic_category().message(EHOSTUNREACH);
        if (!may_be_stale) {
          throw Unavailable(
              cat("cannot reach ", where, ": ", error.what(),
                  may_be_firewall ? cat("; if that host is on, let TCP port ", server_.port, " in") : ""));
        }
      }
    }
  }

  void dial() {
    const std::vector<net::Address> addresses = net::resolve(server_.host, server_.port);
    for (std::size_t index = 0; !socket_; ++index) {
      try {
        socket_ = net::dial(addresses.at(index), secret_, {.purpose = net::Purpose::store}, Deadline(kCallSeconds));
      } catch (const net::ConnectionError&) {
        if (index + 1 == addresses.size()) throw;
      }
    }
    if (const net::Address own = socket_.local_address(); !own.is_loopback()) own_address_ = own.host();
  }

  net::Endpoint server_;
  net::Secret secret_;
  std::mutex mutex_;
  net::Socket socket_;
  std::string own_address_;
};

}  // namespace

std::string answer_request(Store& store, std::string_view request) {
  try {
    Reader reader(request);
    const auto verb = reader.get<Verb>();
    const auto table = reader.get<Table>();
    const auto lease = reader.get<double>();
    const std::string key = reader.get_text();
    const Value expected = read_value(reader);
    const Value desired = read_value(reader);
    if (verb > Verb::list || table > Table::blobs || !(lease >= 0 && lease <= kMaxLeaseSeconds))
      fail("the store was sent a request that it does not know");
    Writer answer;
    answer.put_text("");
    if (verb == Verb::get) write_value(answer, store.get(table, key));
    if (verb == Verb::put) store.put(table, key, desired, lease);
    if (verb == Verb::swap) answer.put(store.swap(table, key, expected, desired, lease) ? '1' : '0');
    for (const auto& [name, value] : verb == Verb::list ? store.list(table, key) : Listing())
      answer.put_text(name).put_text(value);
    return answer.bytes();
  } catch (const Error& error) {
    return Writer().put_text(error.what()).bytes();
  }
}

Server::Server(std::shared_ptr<Store> store, std::vector<net::Socket> listeners, net::Secret secret,
               std::function<void(net::Socket)> to_gateway)
    : store_(std::move(store)), port_(listeners.at(0).local_address().port()), to_gateway_(std::move(to_gateway)) {
  acceptor_ = std::make_unique<net::Acceptor>(std::move(listeners), std::move(secret), net::Hello{});
  thread_ = start_background_thread([this] { accept(); });
}

Server::~Server() {
  stopping_ = true;
  acceptor_->hang_up();
  thread_.join();
  for (Guest& guest : guests_) {
    shutdown(guest.socket.fd(), SHUT_RDWR);
    if (guest.thread.joinable()) guest.thread.join();
  }
}

void Server::accept() {
  while (!stopping_) {
    try {
      auto caller = acceptor_->next(Deadline(1), {});
      guests_.remove_if([](Guest& guest) {
        if (!guest.gone && guest.thread.joinable()) return false;
        if (guest.thread.joinable()) guest.thread.join();
        return true;
      });
      if (caller && caller->hello.purpose == net::Purpose::gateway && to_gateway_) {
        to_gateway_(std::move(caller->socket));
        continue;
      }
      if (!caller || caller->hello.purpose != net::Purpose::store || guests_.size() == kMaxGuests) continue;
      Guest& guest = guests_.emplace_back(std::move(caller->socket));
      guest.thread = std::thread([this, &guest] { attend(guest); });
    } catch (const std::exception& error) {
      log("the store on port ", port_, ": ", error.what());
      std::this_thread::sleep_for(Seconds(1));
    }
  }
}

void Server::attend(Guest& guest) {
  try {
    for (std::array entry = {pollfd{.fd = guest.socket.fd(), .events = POLLIN}}; net::poll_for(entry, kIdleSeconds);) {
      const std::string request = guest.socket.receive_message(2 * kMaxValueBytes, Deadline(kTransferSeconds));
      guest.socket.send_message(answer_request(*store_, request), Deadline(kTransferSeconds));
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the guest has gone, and will call again if it has more.
  }
  guest.socket.finish_writing();
  guest.gone = true;
}

std::shared_ptr<Store> connect_embedded(const net::Endpoint& server, const net::Secret& secret) {
  return std::make_shared<Remote>(server, secret);
}

}  // namespace covey::store
