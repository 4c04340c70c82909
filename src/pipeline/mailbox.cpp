#include "pipeline/mailbox.h"

#include <deque>

#include "base/bytes.h"

namespace covey::pipeline {
namespace {

constexpr std::uint64_t kMaxMessageBytes = 16384 * kMiB;

// A wait for the next message, which the traffic ends.
class Doorbell final : public net::Operation {
 public:
  explicit Doorbell(std::vector<int> ranks) : ranks_(std::move(ranks)) {}

  void start(net::Router& /*router*/) override {}
  void on_transfer(net::Router& /*router*/, std::uint32_t /*lane*/) override {}
  [[nodiscard]] std::vector<int> members() const override { return ranks_; }

 private:
  std::vector<int> ranks_;
};

}  // namespace

// Each message is a frame with its length, and then its bytes. A length of 0 says that no more will come. Only code
// that holds the engine's lock may touch this class.
class Mailbox::Traffic final : public net::Operation {
 public:
  Traffic(std::vector<int> ranks, int rank) : ranks_(std::move(ranks)), rank_(rank), peers_(ranks_.size()) {}

  void start(net::Router& router) override {
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      if (rank != rank_) expect_length(router, rank);
    }
    done = peers_.size() == 1;
  }

  void on_transfer(net::Router& router, std::uint32_t lane) override {
    const int rank = static_cast<int>(lane / 2);
    Peer& peer = peers_[rank];
    if (lane % 2 == 1) {
      if (--peer.outgoing.front().frames == 0) peer.outgoing.pop_front();
    } else if (--peer.frames_due == 0) {
      peer.incoming.keeper ? deliver(router, rank) : expect_bytes(router, rank);
    }
    done = is_closed_ && have_all_closed() &&
           std::ranges::all_of(peers_, [](const Peer& other) { return other.outgoing.empty(); });
  }

  [[nodiscard]] std::vector<int> members() const override { return ranks_; }

  void send(net::Router& router, int rank, Matrix bytes) {
    Peer& peer = peers_.at(rank);
    Outgoing& outgoing = peer.outgoing.emplace_back(bytes.count(), std::move(bytes));
    const auto post = [&](std::byte* data, std::size_t size) {
      ++outgoing.frames;
      router.send(ranks_[rank], {this, static_cast<std::uint32_t>(2 * rank + 1), peer.sent++, data, size});
    };
    post(reinterpret_cast<std::byte*>(&outgoing.length), sizeof outgoing.length);
    for (std::size_t at = 0; at < outgoing.length; at += net::kMaxPayload)
      post(outgoing.bytes.data + at, std::min<std::size_t>(net::kMaxPayload, outgoing.length - at));
  }

  void close(net::Router& router) {
    is_closed_ = true;
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      if (rank != rank_) send(router, rank, {});
    }
  }

  [[nodiscard]] bool have_all_closed() const { return closed_peers_ + 1 == peers_.size(); }

  std::deque<Message> arrived;
  std::shared_ptr<Doorbell> doorbell;

 private:
  struct Outgoing {
    Outgoing(std::uint64_t size, Matrix message) : length(size), bytes(std::move(message)) {}

    std::uint64_t length;
    Matrix bytes;
    std::size_t frames = 0;
  };
  struct Peer {
    std::deque<Outgoing> outgoing;
    std::uint64_t sent = 0;  // These two count frames, and give them their tags.
    std::uint64_t expected = 0;
    std::uint64_t length = 0;
    Matrix incoming;
    std::size_t frames_due = 0;
  };

  void expect(net::Router& router, int rank, std::byte* data, std::size_t size) {
    ++peers_[rank].frames_due;
    router.receive(ranks_[rank], {this, static_cast<std::uint32_t>(2 * rank), peers_[rank].expected++, data, size});
  }

  void expect_length(net::Router& router, int rank) {
    expect(router, rank, reinterpret_cast<std::byte*>(&peers_[rank].length), sizeof(Peer::length));
  }

  void expect_bytes(net::Router& router, int rank) {
    Peer& peer = peers_[rank];
    if (peer.length == 0) return ++closed_peers_, ring();
    if (peer.length > kMaxMessageBytes) fail("rank ", rank, " announced a message of ", peer.length, " bytes");
    peer.incoming = Matrix::allocate(1, peer.length, DType::uint8);
    for (std::size_t at = 0; at < peer.length; at += net::kMaxPayload)
      expect(router, rank, peer.incoming.data + at, std::min<std::size_t>(net::kMaxPayload, peer.length - at));
  }

  void deliver(net::Router& router, int rank) {
    Matrix bytes = std::exchange(peers_[rank].incoming, {});
    if (!is_closed_) arrived.push_back({rank, std::move(bytes)});
    ring();
    expect_length(router, rank);
  }

  void ring() {
    if (const auto bell = std::exchange(doorbell, nullptr)) bell->done = true;
  }

  std::vector<int> ranks_;
  int rank_;
  std::vector<Peer> peers_;
  std::size_t closed_peers_ = 0;
  bool is_closed_ = false;
};

Mailbox::Mailbox(std::shared_ptr<Communicator> communicator, std::uint64_t id)
    : communicator_(std::move(communicator)),
      traffic_(std::make_shared<Traffic>(communicator_->members(), communicator_->rank())) {
  traffic_->context = id;
  traffic_->call.kind = net::Call::Kind::pipeline;
  communicator_->engine().start(traffic_);
}

void Mailbox::send(int rank, std::span<const std::span<const std::byte>> parts) {
  if (rank < 0 || rank >= communicator_->size() || rank == communicator_->rank())
    fail("a pipeline's message cannot go to rank ", rank);
  std::size_t size = 0;
  for (const auto& part : parts) size += round_up(part.size(), kCacheLine);
  if (size == 0 || size > kMaxMessageBytes)
    fail("a pipeline's message has ", size, " bytes; it may have from 1 to ", kMaxMessageBytes);
  const Matrix bytes = Matrix::allocate(1, size, DType::uint8);
  std::byte* at = bytes.data;
  for (const auto& part : parts) {
    at = std::fill_n(std::ranges::copy(part, at).out, round_up(part.size(), kCacheLine) - part.size(), std::byte{});
  }
  communicator_->engine().with_router([&](net::Router& router) { traffic_->send(router, rank, bytes); });
}

std::optional<Mailbox::Message> Mailbox::receive(bool may_wait) {
  net::ProgressEngine& engine = communicator_->engine();
  while (true) {
    std::optional<Message> message;
    std::shared_ptr<Doorbell> doorbell;
    engine.with_router([&](net::Router& router) {
      if (!traffic_->arrived.empty()) {
        message = std::move(traffic_->arrived.front());
        traffic_->arrived.pop_front();
      } else if (may_wait && !traffic_->have_all_closed()) {
        traffic_->doorbell = doorbell = std::make_shared<Doorbell>(communicator_->members());
        doorbell->context = traffic_->context;
        doorbell->call = traffic_->call;
        router.start(doorbell);
      }
    });
    engine.check(describe(traffic_->call));
    if (!doorbell) return message;
    engine.wait(*doorbell);
  }
}

void Mailbox::close() {
  communicator_->engine().with_router([&](net::Router& router) { traffic_->close(router); });
  communicator_->engine().wait(*traffic_);
}

}  // namespace covey::pipeline
