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

// It covers the choice of TLS, so that nobody in between can turn that off.
std::string proof(const Secret& secret, std::string_view role, std::string_view challenge, std::string_view claim) {
  return hmac_sha256(secret.key, cat(secret.tls ? "tls " : "", role, challenge, claim));
}

// Gateways hand their connections over to processes, which then encrypt from end to end.
bool needs_tls(const Secret& secret, const Hello& hello, const Socket& socket) {
  return secret.tls && hello.purpose != Purpose::gateway && socket.local_address().family() != AF_UNIX;
}

}  // namespace

Socket dial(const Address& address, const Secret& secret, const Hello& hello, Deadline deadline) {
  Socket socket = Socket::connect(address, deadline);
  const std::string challenge = socket.receive_all(kChallengeBytes, deadline);
  Reader reader(challenge);
  if (reader.get_raw(kMagic.size()) != kMagic) throw RefusedError("the program that listens there is not Covey");
  if (const auto version = reader.get<std::uint32_t>(); version != kWireVersion) {
    throw RefusedError(cat("it speaks wire version ", version, " and this rank speaks ", kWireVersion,
                           "; install the same Covey release on every host"));
  }
  const std::string claim = Writer().put(hello).bytes() + random_bytes(kNonceBytes);
  socket.send_all(claim + proof(secret, "caller", challenge, claim), deadline);
  if (!equal_secrets(socket.receive_all(kProofBytes, deadline), proof(secret, "listener", challenge, claim))) {
    throw RefusedError("it belongs to another job, or has another COVEY_KEY or COVEY_TLS");
  }
  if (needs_tls(secret, hello, socket))
    socket.secure(Tls::with_secret(socket.fd(), proof(secret, "traffic", challenge, claim), false), deadline);
  return socket;
}

Acceptor::Acceptor(std::vector<Socket> listeners, Secret secret, const Hello& self)
    : listeners_(std::move(listeners)), secret_(std::move(secret)), self_(self) {}

std::optional<Acceptor::Caller> Acceptor::next(Deadline deadline, const Interrupt& interrupt) {
  while (!deadline.passed() && !hung_up_) {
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

void Acceptor::hang_up() {
  hung_up_ = true;
  for (const Socket& listener : listeners_) shutdown(listener.fd(), SHUT_RDWR);
}

void Acceptor::greet(const Socket& listener) {
  Socket socket = listener.accept();
  if (!socket) return;
  std::string challenge = cat(kMagic, Writer().put(kWireVersion).bytes(), random_bytes(kNonceBytes));
  if (socket.send_some(challenge) != challenge.size()) return;
  if (pending_.size() == kMaxPending) pending_.pop_front();
  pending_.push_back({.socket = std::move(socket), .challenge = std::move(challenge)});
}

// Returns true once the caller is admitted.
bool Acceptor::hear_claim(Pending& pending) {
  std::string block(kClaimBytes + kProofBytes - pending.answer.size(), '\0');
  const auto received = pending.socket.receive_some(block.data(), block.size());
  pending.over = !received || *received == block.size();
  pending.answer.append(block, 0, received.value_or(0));
  if (received != block.size()) return false;

  const std::string claim = pending.answer.substr(0, kClaimBytes);
  const auto prove = [&](std::string_view role) { return proof(secret_, role, pending.challenge, claim); };
  const Hello hello = pending.hello = Reader(claim).get<Hello>();
  const bool admitted = equal_secrets(pending.answer.substr(kClaimBytes), prove("caller")) && hello.to == self_.to &&
                        hello.generation == self_.generation && hello.job == self_.job;
  const std::string reply = admitted ? prove("listener") : std::string(kProofBytes, '\0');
  if (!admitted) ++refused_;
  if (pending.socket.send_some(reply) != reply.size() || !admitted) return false;
  if (needs_tls(secret_, hello, pending.socket))
    pending.socket.begin_tls(Tls::with_secret(pending.socket.fd(), prove("traffic"), true));
  return true;
}

std::optional<Acceptor::Caller> Acceptor::listen_to(Pending& pending) {
  try {
    if (pending.socket.tls() == nullptr && !hear_claim(pending)) return std::nullopt;
    pending.over = pending.socket.tls() == nullptr || pending.socket.tls()->shake_hands();
  } catch (const Error&) {
    pending.over = true;
    return std::nullopt;
  }
  return pending.over ? std::optional(Caller{std::move(pending.socket), pending.hello}) : std::nullopt;
}

}  // namespace covey::net
