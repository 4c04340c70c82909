#include "store/ignite_client.h"

#include <array>
#include <cmath>

namespace covey::store::ignite {
namespace {

constexpr double kConnectSeconds = 2;
// Longer than the 10 s for which Ignite holds requests, by default, while it finds out that a node has failed.
constexpr double kAnswerSeconds = 15;
constexpr std::size_t kMaxAnswerBytes = 1024 * kMiB;
constexpr std::int32_t kNoSuchCache = 1000;
constexpr std::int32_t kForbidden = 1012;
constexpr std::int32_t kLoginFailed = 2000;

}  // namespace

template <class Action>
auto IgniteClient::on_some_node(Action action) {
  std::vector<std::string> tried;
  // A connection that has gone stale says nothing about its node, which then gets a second try at the end.
  for (std::size_t left = url_.nodes.size() + (socket_ ? 1 : 0); left > 0; --left) {
    const net::Endpoint& node = url_.nodes[current_];
    try {
      if (!socket_) connect(node);
      return action();
    } catch (const net::RefusedError& error) {
      socket_ = {};
      throw net::RefusedError(cat("Ignite at ", node.text(), " cannot be used: ", error.what()));
    } catch (const net::ConnectionError& error) {
      socket_ = {};
      tried.push_back(cat(node.text(), " (", error.what(), ")"));
      current_ = (current_ + 1) % url_.nodes.size();
    }
  }
  throw Unavailable(cat("cannot reach Ignite; tried ", join(tried)));
}

void IgniteClient::connect(const net::Endpoint& node) {
  std::string problem;
  try {
    for (const net::Address& address : net::resolve(node.host, node.port)) {
      try {
        if (!socket_) socket_ = net::Socket::connect(address, Deadline(kConnectSeconds));
      } catch (const net::ConnectionError& error) {
        problem = error.what();
      }
    }
  } catch (const Error& error) {
    problem = error.what();
  }
  if (!socket_) throw net::ConnectionError(problem);
  if (url_.tls)
    socket_.secure(net::Tls::with_certificates(socket_.fd(), node.host, *url_.tls), Deadline(kAnswerSeconds));
  shake_hands();
  if (const net::Address own = socket_.local_address(); !own.is_loopback()) own_address_ = own.host();
}

void IgniteClient::shake_hands() {
  constexpr std::uint8_t kHandshake = 1;
  constexpr std::uint8_t kThinClient = 2;
  constexpr char kNodeEndpointsFeature = 1 << 3;
  Writer hello;
  hello.put(kHandshake).put(std::array<std::int16_t, 3>{1, 7, 0}).put(kThinClient);
  write_field(hello, {"", DType::uint8, true, {kNodeEndpointsFeature}});
  if (!url_.user.empty()) {
    write_text(hello, url_.user);
    write_text(hello, url_.password);
  }
  const Deadline deadline(kAnswerSeconds);
  std::string answer;
  try {
    socket_.send_message(hello.bytes(), deadline);
    answer = socket_.receive_message(64 * kKiB, deadline);
  } catch (const Error& error) {
    throw net::ConnectionError(cat("no handshake: ", error.what(), "; is that its thin-client port, and does it want ",
                                   url_.tls ? "a certificate from ?cert=" : "ignites://", "?"));
  }
  Reader reader(answer);
  if (reader.get<std::uint8_t>() == 1) return;
  const auto version = reader.get<std::array<std::int16_t, 3>>();
  const std::string reason = read_plain(reader).value_or("");
  if (reader.rest().size() >= sizeof kLoginFailed && reader.get<std::int32_t>() == kLoginFailed)
    throw net::RefusedError(cat(reason, " (log in with ignite://USER:PASSWORD@HOST)"));
  if (version[0] == 1 && version[1] < 7) throw net::RefusedError("Covey needs Ignite 2.11 or a later 2.x");
  throw net::ConnectionError(reason);
}

std::string IgniteClient::exchange(Operation operation, const Writer& request) {
  enum Flags : std::uint16_t { kFailed = 1, kTopologyChanged = 2 };
  const Deadline deadline(kAnswerSeconds);
  socket_.send_message(Writer().put(operation).put(++requests_).bytes() + request.bytes(), deadline);
  const std::string answer = socket_.receive_message(kMaxAnswerBytes, deadline);
  Reader reader(answer);
  if (reader.get<std::int64_t>() != requests_) throw net::ConnectionError("it answered another request");
  const auto flags = reader.get<std::uint16_t>();
  if ((flags & kTopologyChanged) != 0) reader.get_raw(sizeof(std::int64_t) + sizeof(std::int32_t));
  if ((flags & kFailed) == 0) return std::string(reader.rest());
  const auto status = reader.get<std::int32_t>();
  const std::string reason = read_plain(reader).value_or("");
  if (status == kNoSuchCache) throw NoSuchCache(reason);
  if (status == kForbidden) throw net::RefusedError(reason);
  throw net::ConnectionError(reason);  // Such as a node that is stopping.
}

std::string IgniteClient::ask(Operation operation, const Writer& request) {
  return on_some_node([&] { return exchange(operation, request); });
}

Writer IgniteClient::about(const std::string& cache, double lease) {
  enum Flags : std::uint8_t { kKeepBinary = 1, kExpires = 4 };
  constexpr std::int64_t kUnchanged = -2;
  const auto milliseconds = static_cast<std::int64_t>(std::ceil(lease * 1e3));
  Writer request;
  request.put(cache_id(cache)).put<std::uint8_t>(kKeepBinary | (lease > 0 ? kExpires : 0));
  if (lease > 0) request.put(milliseconds).put(milliseconds).put(kUnchanged);  // On creation, update and access.
  return request;
}

void IgniteClient::create_cache(const std::string& name, bool replicated) {
  enum Property : std::int16_t { kName, kMode, kAtomicity, kBackups, kWriteSynchronisation, kReadFromBackup = 6 };
  enum Choice : std::int32_t { kReplicated = 1, kPartitioned = 2, kTransactional = 0, kAtomic = 1, kFullSync = 0 };
  Writer settings;
  settings.put<std::int16_t>(6).put(kName);
  write_text(settings, name);
  settings.put(kMode).put(replicated ? kReplicated : kPartitioned);
  // An atomic cache's copies can disagree about a swap that a node's failure cut short.
  settings.put(kAtomicity).put(replicated ? kTransactional : kAtomic);
  settings.put(kBackups).put<std::int32_t>(1).put(kWriteSynchronisation).put(kFullSync);
  settings.put(kReadFromBackup).put(false);
  ask(Operation::get_or_create_cache, Writer().put_text(settings.bytes()));
}

std::vector<Row> IgniteClient::scan(const std::string& cache, int partition) {
  constexpr std::int32_t kPageRows = 256;
  Writer request = about(cache);
  write_null(request);
  request.put(kPageRows).put<std::int32_t>(partition).put(false);
  const FindType find = std::bind_front(&IgniteClient::find_type, this);
  return on_some_node([&] {
    std::vector<Row> rows;
    std::string page = exchange(Operation::scan, request);
    Reader reader(page);
    for (const auto cursor = reader.get<std::int64_t>();; reader = Reader(page)) {
      for (std::size_t left = read_count(reader); left > 0; --left) {
        Row& row = rows.emplace_back();
        read_value(reader, "", row.key, find);
        read_value(reader, "", row.value, find);
      }
      if (reader.get<std::uint8_t>() == 0) return rows;
      page = exchange(Operation::next_page, Writer().put(cursor));
    }
  });
}

const BinaryType& IgniteClient::find_type(std::int32_t type, std::int32_t schema) {
  BinaryType& known = types_[type];
  if (known.schemas.contains(schema)) return known;
  const std::string answer = exchange(Operation::get_binary_type, Writer().put(type));
  Reader reader(answer);
  if (reader.get<std::uint8_t>() == 0) fail("Ignite does not know the class of one of its own values");
  reader.get<std::int32_t>();
  read_plain(reader);  // Its name, and that of its affinity key.
  read_plain(reader);
  for (std::size_t left = read_count(reader); left > 0; --left) {
    const std::string name = read_plain(reader).value_or("");
    known.names[reader.get<std::array<std::int32_t, 2>>()[1]] = name;
  }
  if (reader.get<std::uint8_t>() != 0) fail("Ignite sent an enumeration as an object");
  for (std::size_t left = read_count(reader); left > 0; --left) {
    auto& ids = known.schemas[reader.get<std::int32_t>()];
    ids.resize(read_count(reader));
    for (std::int32_t& id : ids) id = reader.get<std::int32_t>();
  }
  return known;
}

}  // namespace covey::store::ignite
