// Mutates valid messages of each wire format. A parser may refuse one with an Error, and may do nothing else that the
// sanitizers would object to. FUZZ_ROUNDS makes a run longer.
#include <random>

#include "base/bytes.h"
#include "base/environment.h"
#include "base/files.h"
#include "cluster/output.h"
#include "cluster/shepherd.h"
#include "group/roster.h"
#include "kernels/rule_codec.h"
#include "net/channel.h"
#include "net/control.h"
#include "net/doors.h"
#include "net/gateway.h"
#include "net/router.h"
#include "ranks.h"
#include "server/server.h"
#include "state/manifest.h"
#include "store/embedded.h"
#include "store/ignite_wire.h"
#include "store/url.h"

namespace covey {
namespace {

using store::Table;

std::string mutated(std::string bytes, std::mt19937_64& random) {
  constexpr std::array<std::int64_t, 9> kEdges = {0, 1, -1, 2, 0x7f, 0x7fffffff, 1LL << 31, 1LL << 32, INT64_MIN};
  for (auto changes = 1 + random() % 3; changes > 0 && !bytes.empty(); --changes) {
    const std::size_t at = random() % bytes.size();
    const std::size_t length = std::min<std::size_t>(bytes.size() - at, 1U << (random() % 4));
    switch (random() % 6) {
      case 0: bytes[at] = static_cast<char>(random()); break;
      case 1: bytes[at] = static_cast<char>(bytes[at] ^ (1U << (random() % 8))); break;
      case 2: std::memcpy(&bytes[at], &kEdges.at(random() % kEdges.size()), length); break;
      case 3: bytes.erase(at, random() % 4 == 0 ? std::string::npos : length); break;
      case 4: bytes.insert(random() % bytes.size(), bytes.substr(at, random() % 64)); break;
      default: ++bytes[at];
    }
  }
  return bytes;
}

// `cost` divides the number of rounds.
void fuzz(const std::string& valid, const std::function<void(const std::string&)>& parse, int cost = 1) {
  ASSERT_EQ(test::error_of([&] { parse(valid); }), "");
  std::mt19937_64 random(valid.size());
  int refused = 0;
  for (int left = parse_number<int>(get_variable("FUZZ_ROUNDS").value_or("")).value_or(3000) / cost; left > 0; --left)
    refused += test::error_of([&] { parse(mutated(valid, random)); }).empty() ? 0 : 1;
  EXPECT_GT(refused, 0);
}

std::pair<net::Socket, net::Socket> connected_pair() {
  std::array<int, 2> ends{};
  EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()), 0);
  return {net::Socket(net::Fd(ends[0])), net::Socket(net::Fd(ends[1]))};
}

// A connection on which `bytes` have come, and then its end.
net::Socket having_received(const std::string& bytes) {
  auto [sender, receiver] = connected_pair();
  sender.send_all(bytes, Deadline(60));
  return std::move(receiver);
}

TEST(Fuzz, Frames) {
  const net::FrameHeader put{.kind = net::FrameKind::put, .context = 7, .tag = 16, .bytes = 32};
  const net::FrameHeader message{.bytes = 8, .call = {.kind = net::Call::Kind::all_reduce, .count = 2}};
  fuzz(Writer().put(put).bytes() + std::string(32, 'p') + Writer().put(message).put(1.0).bytes(),
       [](const std::string& bytes) {
         std::vector<std::unique_ptr<net::Link>> links(2);
         links[1] = net::make_tcp_link(having_received(bytes));
         net::Router router(0, 0, std::move(links), {"a", "b"});
         router.open_window(7, net::Memory::make_private(64));
         while (router.pump(true)) continue;
         net::describe(Reader(bytes + std::string(64, 0)).get<net::FrameHeader>().call);
       });
}

TEST(Fuzz, RequestsToAServer) {
  const server::Spec spec{.servers = 1, .seats = 1, .tensors = {{DType::float32, 64}, {DType::float32, 256, 16}}};
  fuzz(spec.encode(), [](const std::string& bytes) { server::Spec::decode(bytes); });
  Writer requests;
  const auto add = [&](server::Kind kind, std::uint32_t chunk, const std::string& body) {
    net::Message::Head head =
        server::make_message(kind, {.form = 1, .slot = server::kValues, .chunk = chunk, .id = 1, .weight = 1}).head;
    head.bytes = body.size();
    requests.put(head).put_raw(body.data(), body.size());
  };
  add(server::Kind::rules, 0, encode_rules(std::vector<Rule>(2, Adam{})));
  add(server::Kind::store, 0, std::string(64, '\0'));
  add(server::Kind::push, 0, std::string(64, '\1'));
  add(server::Kind::pull, 1, "");
  const net::Waker waker;
  fuzz(requests.bytes(), [&](const std::string& bytes) {
    server::Table table(spec, 0, 30);
    server::Guest guest{net::Channel(having_received(bytes))};
    table.admit(guest, spec, 0, 0);
    while (!guest.channel.ended()) {
      net::Channel::attend(std::array{&guest.channel}, waker, 30);
      while (auto request = guest.channel.receive()) table.handle(guest, std::move(*request));
      table.advance();
    }
  });
}

TEST(Fuzz, Handshakes) {
  const net::Address address = net::Address::abstract(cat("covey-fuzz-", getpid()));
  std::vector<net::Socket> listeners;
  listeners.push_back(net::Socket::listen(address));
  net::Acceptor acceptor(std::move(listeners), {"key"}, {});
  std::mt19937_64 random(1);
  for (int round = 0; round < 100; ++round) {
    const net::Socket caller = net::Socket::connect(address, Deadline(60));
    caller.send_all(mutated(std::string(100, '\0'), random), Deadline(60));
    EXPECT_FALSE(acceptor.next(Deadline(2e-3), {}));
  }
  std::jthread honest([&] { net::dial(address, {"key"}, {}, Deadline(60)); });
  EXPECT_TRUE(acceptor.next(Deadline(60), {}));
}

TEST(Fuzz, RequestsToAGateway) {
  const std::string address = net::gateway_address_of(cat("fuzz-", getpid()));
  net::Gateway gateway(address, {"key"});
  const auto ask = [&](const std::string& request) {
    auto [caller, called] = connected_pair();
    caller.send_message(request, Deadline(60));
    gateway.admit(std::move(called));
    // No process listens behind this gateway, so that is the one good answer.
    if (const std::string answer = caller.receive_message(kMiB, Deadline(60)); answer != "Connection refused")
      fail(answer);
  };
  Writer connect;
  connect.put<std::uint8_t>(2).put_text("caller").put_text(address).put_text(address).put(7).put(1.0).put(false);
  fuzz(connect.bytes(), ask, 10);
  EXPECT_EQ(test::error_of([&] { ask(connect.bytes()); }), "");
}

TEST(Fuzz, RequestsToTheStore) {
  const auto store = store::open_sqlite(":memory:");
  Writer swap;
  swap.put<std::uint8_t>(2)
      .put(Table::live)
      .put(5.0)
      .put_text("key")
      .put(true)
      .put_text("old")
      .put(true)
      .put_text("new");
  fuzz(swap.bytes(), [&](const std::string& bytes) {
    if (const std::string problem = Reader(store::answer_request(*store, bytes)).get_text(); !problem.empty())
      fail(problem);
  });
  fuzz("ignites://u%41:p@a:1,[::1]/n?ca=x", [](const std::string& text) { store::Url::parse(text); });
}

TEST(Fuzz, Records) {
  fuzz(encode(Roster{.members = {{"a", "b", "c", {"d"}, 1}}}), [](const std::string& text) { decode_roster(text); });
  fuzz(encode(Candidate{.unreachable = {"a"}}), [](const std::string& text) { decode_candidate(text); });
  fuzz(
      encode(cluster::Job{.tasks = {{}}, .results = {{"a", {}}}}),
      [](const std::string& text) { cluster::decode_job(text); }, 3);
  fuzz(Manifest{.updates = {{"a", 1}}, .data = DataPosition(), .files = {{"f", {}}}}.to_json(),
       [](const std::string& text) { Manifest::from_json(text, "it"); });
  fuzz(encode_rules(std::vector<Rule>(2, AdamW{})), [](const std::string& bytes) { decode_rules(bytes, 2); });
}

TEST(Fuzz, BundlesAndOutput) {
  const auto store = store::open_sqlite(":memory:");
  store::Packer packer(*store);
  std::istringstream content("contents");
  packer.add("a/b", content, 4);
  packer.add("c", content, 4, true);
  const store::Bundle bundle = packer.finish();
  const auto [key, packed] = *store->list(Table::blobs, "").begin();
  const TemporaryFolder outer;
  fuzz(
      packed,
      [&](const std::string& bytes) {
        store->put(Table::blobs, key, bytes);
        std::filesystem::remove_all(outer.path() / "inner");
        store::unpack(*store, bundle, outer.path() / "inner");
      },
      5);
  EXPECT_LE(std::distance(std::filesystem::directory_iterator(outer.path()), {}), 1);

  cluster::OutputWriter writer("job", {.number = 0});
  writer.add(1, "a line\n");
  writer.flush(*store);
  for (const auto& [name, blob] : store->list(Table::blobs, "output/")) {
    fuzz(
        blob,
        [&](const std::string& bytes) {
          store->put(Table::blobs, name, bytes);
          cluster::OutputReader().read(*store, {.id = "job", .starts = 1});
        },
        5);
    store->put(Table::blobs, name, blob);
  }
}

TEST(Fuzz, ValuesFromIgnite) {
  using namespace store::ignite;
  Writer map;
  write_map(map, {{"x", DType::float32, true, std::string(8, '\1')}, {.name = "y", .bytes = "text"}});
  const auto footer = static_cast<std::int32_t>(24 + map.bytes().size());
  const std::string object = Writer()
                                 .put<std::uint8_t>(103)
                                 .put<std::uint8_t>(1)
                                 .put<std::uint16_t>(2 | 8 | 32)
                                 .put(std::array{1, 0, footer + 1, 5, footer})
                                 .bytes() +
                             map.bytes() + '\x18';
  const BinaryType known{{{9, "field"}}, {{5, {9}}}};
  fuzz(Writer().put<std::uint8_t>(27).put_text(object).put(0).bytes(), [&](const std::string& bytes) {
    Reader reader(bytes);
    Fields fields;
    read_value(reader, "", fields, [&](int, int) -> const BinaryType& { return known; });
  });
}

}  // namespace
}  // namespace covey
