#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "net/socket.h"

/// Both ends of every connection prove that they hold the job's key, without sending it.
namespace covey::net {

constexpr std::uint32_t kWireVersion = 3;

enum class Purpose : std::uint32_t { rendezvous, control, data, server, store, gateway };

constexpr std::string_view kKeyAdvice =
    "set COVEY_KEY to the same secret on every host (make one: openssl rand -hex 16)";

constexpr std::string_view kFirewallAdvice =
    "If a firewall is in the way, open a range of ports and set COVEY_PORTS=FIRST-LAST, or start the job with "
    "`covey run`, which needs one open port on one host";

/// The settings that both ends of a connection must share.
struct Secret {
  std::string key;
  bool tls = false;  ///< Encrypts what follows the handshake, with keys that come from `key`.
};

/// What a caller says about itself. The key's proof covers it.
struct Hello {
  Purpose purpose = Purpose::rendezvous;
  std::uint32_t from = 0;
  std::uint32_t to = 0;
  std::uint32_t generation = 0;
  std::uint64_t job = 0;  ///< Tells apart jobs that share a key; 0 until the rendezvous has ended.
};

Socket dial(const Address& address, const Secret& secret, const Hello& hello, Deadline deadline);

/// Runs the handshake with many callers at once, so that a silent caller does not block the others.
class Acceptor {
 public:
  struct Caller {
    Socket socket;
    Hello hello;
  };

  /// Admits callers whose Hello has the `to`, `generation` and `job` of `self`.
  Acceptor(std::vector<Socket> listeners, Secret secret, const Hello& self);

  /// Returns the next authenticated caller, or nothing if the deadline passes first.
  std::optional<Caller> next(Deadline deadline, const Interrupt& interrupt);
  /// Makes the current and all later calls of next() return nothing. Any thread may call it.
  void hang_up();
  [[nodiscard]] int refused() const { return refused_; }

 private:
  struct Pending {
    Socket socket;
    std::string challenge;
    std::string answer;
    Hello hello;
    bool over = false;
  };

  void greet(const Socket& listener);
  bool hear_claim(Pending& pending);
  std::optional<Caller> listen_to(Pending& pending);

  std::vector<Socket> listeners_;
  Secret secret_;
  Hello self_;
  std::deque<Pending> pending_;
  int refused_ = 0;
  std::atomic<bool> hung_up_ = false;
};

}  // namespace covey::net
