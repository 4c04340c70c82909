#include "net/handshake.h"

#include "base/bytes.h"
#include "base/digest.h"

// listener: magic, version, nonce.  caller: Hello, nonce, proof.  listener: proof.
// A proof is an HMAC of the speaker's role and everything said before it.
namespace covey::net {
namespace {

constexpr std::string_view kMagic = "COVEY\r\n\x1a";
constexpr std::size_t kNonceBytes = 32;
constexpr std::size_t kProofBytes = 32;
constexpr std::size_t kChallengeBytes = kMagic.size() + sizeof kWireVersion + kNonceBytes;
constexpr std::size_t kClaimBytes = sizeof(Hello) + kNonceBytes;
constexpr std::size_t kMaxPending = 256;

std::string proof(const std::string& key, std::string_view role, std::string_view challenge, std::string_view claim) {
  return hmac_sha256(key, cat(role, challenge, claim));
}

}  // namespace

Socket dial(const Address& address, const std::string& key, const Hello& hello, Deadline deadline) {
  Socket socket = Socket::connect(address, deadline);
  const std::string challenge = socket.receive_all(kChallengeBytes, deadline);
  Reader reader(challenge);
  if (reader.get_raw(kMagic.size()) != kMagic) throw RefusedError("the program that listens there is not Covey");
  if (const auto version = reader.get<std::uint32_t>(); version != kWireVersion) {
    throw RefusedError(cat("it speaks wire version ", version, " and this rank speaks ", kWireVersion,
                           "; install the same Covey release on every host"));
  }
  const std::string claim = Writer().put(hello).bytes() + random_bytes(kNonceBytes);
  socket.send_all(claim + proof(key, "caller", challenge, claim), deadline);
  if (!equal_secrets(socket.receive_all(kProofBytes, deadline), proof(key, "listener", challenge, claim))) {
    throw RefusedError("it belongs to another job, or has another COVEY_KEY");
  }
  return socket;
}

Acceptor::Acceptor(std::vector<Socket> listeners, std::string key, const Hello& self)
    : listeners_(std::move(listeners)), key_(std::move(key)), self_(self) {}

std::optional<Acceptor::Caller> Acceptor::next(Deadline deadline, const Interrupt& interrupt) {
  while (!deadline.passed()) {
    std::erase_if(pending_, [](const Pending& pending) { return pending.over; });
    std::vector<pollfd> entries;
    entries.reserve(listeners_.size() + pending_.size());
    for (const Socket& listener : listeners_) entries.push_back({.fd = listener.fd(), .events = POLLIN});
    for (const Pending& pending : pending_) entries.push_back({.fd = pending.socket.fd(), .events = POLLIN});
    if (!poll_for(entries, deadline.within(0.1).seconds_left()) && interrupt) interrupt();
    for (Pending& pending : pending_) {
      if (auto caller = listen_to(pending)) return caller;
    }
    for (const Socket& listener : listeners_) greet(listener);
  }
  return std::nullopt;
}

void Acceptor::greet(const Socket& listener) {
  Socket socket = listener.accept();
  if (!socket) return;
  std::string challenge = cat(kMagic, Writer().put(kWireVersion).bytes(), random_bytes(kNonceBytes));
  if (socket.send_some(challenge) != challenge.size()) return;
  if (pending_.size() == kMaxPending) pending_.pop_front();
  pending_.push_back({.socket = std::move(socket), .challenge = std::move(challenge)});
}

std::optional<Acceptor::Caller> Acceptor::listen_to(Pending& pending) {
  std::string block(kClaimBytes + kProofBytes - pending.answer.size(), '\0');
  const auto received = pending.socket.receive_some(block.data(), block.size());
  pending.over = !received || *received == block.size();
  pending.answer.append(block, 0, received.value_or(0));
  if (received != block.size()) return std::nullopt;

  const std::string claim = pending.answer.substr(0, kClaimBytes);
  const auto hello = Reader(claim).get<Hello>();
  const bool admitted =
      equal_secrets(pending.answer.substr(kClaimBytes), proof(key_, "caller", pending.challenge, claim)) &&
      hello.to == self_.to && hello.generation == self_.generation && hello.job == self_.job;
  const std::string reply =
      admitted ? proof(key_, "listener", pending.challenge, claim) : std::string(kProofBytes, '\0');
  if (!admitted) ++refused_;
  if (pending.socket.send_some(reply) != reply.size() || !admitted) return std::nullopt;
  return Caller{std::move(pending.socket), hello};
}

}  // namespace covey::net
