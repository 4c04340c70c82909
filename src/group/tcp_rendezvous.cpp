#include "group/tcp_rendezvous.h"

#include <algorithm>
#include <map>
#include <thread>

#include "base/bytes.h"
#include "base/elements.h"
#include "base/log.h"
#include "group/discovery.h"
#include "net/doors.h"
#include "net/handshake.h"

namespace covey {
namespace {

using net::Address;
using net::kKeyAdvice;
using net::Socket;

constexpr std::size_t kMaxCardBytes = 16 * kKiB;
constexpr double kMessageSeconds = 5;
constexpr double kFirstLogSeconds = 10;
constexpr double kFirstLogSecondsIfSilent = 3;

struct Arrival {
  Socket socket;
  int rank = 0;
  int size = 0;
  std::string host;
  Card card;
};

std::string ranks_text(const std::vector<int>& ranks) {
  return cat(ranks.size() == 1 ? "rank " : "ranks ", join(ranks));
}

class TcpRendezvous final : public Rendezvous {
 public:
  explicit TcpRendezvous(GroupOptions options) : options_(std::move(options)) {}

  std::string key() override { return options_.key; }

  std::vector<Card> exchange(const std::string& card) override {
    if (options_.address.empty() || options_.port == 0)
      fail("a group of ", options_.size, " needs an address and a port");
    if (options_.rank != 0) return report_to(call_rank_zero(), card);
    if (auto listeners = listen(); !listeners.empty()) return collect(std::move(listeners), card);
    // If the port's holder is this job's other rank 0, its answer names the doubled rank to everyone.
    Socket holder;
    try {
      holder = net::dial(net::resolve(net::kLoopback, options_.port).front(), secret(), {}, Deadline(0.5));
    } catch (const Error&) {
      fail("port ", options_.port, " on ", options_.host, " is taken by another program or job; choose another port");
    }
    return report_to(holder, card);
  }

 private:
  [[nodiscard]] net::Secret secret() const { return {options_.key, options_.tls}; }

  // With no key, only the loopback interface is safe to use.
  [[nodiscard]] std::vector<Address> addresses_of_rank_zero() const {
    auto addresses = net::resolve(options_.address, options_.port);
    if (!options_.key.empty()) return addresses;
    const auto own = net::interface_addresses();
    const bool local = std::ranges::any_of(addresses, [&](const Address& address) {
      return address.is_loopback() || (options_.one_host && std::ranges::count(own, address.host()) > 0);
    });
    if (!local) throw net::RefusedError(cat("a job across hosts needs a key: ", kKeyAdvice));
    return net::resolve(net::kLoopback, options_.port);
  }

  [[nodiscard]] std::vector<Socket> listen() const {
    const bool on_loopback = options_.key.empty() && addresses_of_rank_zero().front().is_loopback();
    return net::listen_for_peers(on_loopback, {options_.port, options_.port});
  }

  [[nodiscard]] Socket call_rank_zero() const {
    const Deadline deadline(options_.start_timeout);
    Deadline next_log(kFirstLogSeconds);
    bool has_told_of_silence = false;
    for (double pause = 1e-3;; pause = std::min(2 * pause, 0.1)) {
      std::vector<std::string> tried;
      bool refused = false;
      const auto began = Clock::now();
      for (const Address& address : try_resolving(tried)) {
        try {
          return net::dial(address, secret(), {}, Deadline(std::min(kMessageSeconds, options_.timeout)));
        } catch (const Error& error) {
          refused = refused || dynamic_cast<const net::RefusedError*>(&error) != nullptr;
          tried.push_back(cat(address.text(), " (", error.what(), ")"));
        }
      }
      // A host on which rank 0 is still starting refuses at once, while a firewall usually stays silent.
      const bool is_silent = seconds_since(began) > kFirstLogSecondsIfSilent;
      const std::string problem =
          cat(own_name(), " cannot reach rank 0; tried ", join(tried),
              is_silent ? cat("; let TCP port ", options_.port, " in at ", options_.address) : "");
      if (refused || deadline.passed()) throw PeerError(problem);
      if (next_log.passed() || (is_silent && !std::exchange(has_told_of_silence, true))) {
        log(problem, "; trying on");
        next_log = Deadline(6 * kFirstLogSeconds);
      }
      if (options_.interrupt) options_.interrupt();
      std::this_thread::sleep_for(Seconds(pause));
    }
  }

  // A name may not resolve until its host is up, as in Kubernetes.
  std::vector<Address> try_resolving(std::vector<std::string>& tried) const {
    try {
      return addresses_of_rank_zero();
    } catch (const net::RefusedError&) {
      throw;
    } catch (const Error& error) {
      tried.emplace_back(error.what());
      return {};
    }
  }

  [[nodiscard]] std::vector<Card> report_to(const Socket& socket, const std::string& card) const {
    const Deadline deadline(options_.start_timeout + kMessageSeconds);
    try {
      const std::string address_used = socket.peer_address().host();
      socket.send_message(Writer().put(options_.rank).put(options_.size).put_text(options_.host).put_text(card).bytes(),
                          deadline);
      if (!socket.wait_readable(deadline, options_.interrupt)) throw net::ConnectionError("it does not answer");
      const std::string reply = socket.receive_message((options_.size + 1) * kMaxCardBytes, deadline);
      Reader reader(reply);
      if (const std::string problem = reader.get_text(); !problem.empty()) throw PeerError(problem);
      std::vector<Card> cards(options_.size);
      for (Card& other : cards) {
        other = {reader.get_text(), reader.get_text()};
        if (other.seen_at.empty()) other.seen_at = address_used;  // It is on rank 0's host.
      }
      return cards;
    } catch (const net::ConnectionError& error) {
      throw PeerError(cat(own_name(), " lost rank 0 (", options_.address, ") while the job started: ", error.what()));
    }
  }

  std::vector<Card> collect(std::vector<Socket> listeners, const std::string& card) {
    arrivals_.clear();
    arrivals_.push_back({.size = options_.size, .host = options_.host, .card = {card}});
    const int refused = wait_for_all(std::move(listeners));
    std::string problem = find_problem();
    if (!problem.empty() && refused > 0) problem += cat("; ", refused, " callers were refused for a wrong COVEY_KEY");
    if (!missing().empty() && options_.key.empty()) problem += cat("; if ranks are on other hosts, ", kKeyAdvice);

    std::ranges::sort(arrivals_, {}, &Arrival::rank);
    std::vector<Card> cards;
    Writer reply;
    reply.put_text(problem);
    for (const Arrival& arrival : arrivals_) {
      cards.push_back(arrival.card);
      if (problem.empty()) reply.put_text(arrival.card.bytes).put_text(arrival.card.seen_at);
    }
    for (const Arrival& arrival : std::exchange(arrivals_, {})) {
      try {
        if (arrival.socket) arrival.socket.send_message(reply.bytes(), Deadline(kMessageSeconds));
      } catch (const net::ConnectionError&) {
        if (problem.empty()) problem = cat("rank ", arrival.rank, " (", arrival.host, ") went away again");
      }
    }
    if (!problem.empty()) fail(problem);
    return cards;
  }

  // The listener is closed on return, before any rank is answered, so that the port can serve the next group.
  int wait_for_all(std::vector<Socket> listeners) {
    net::Acceptor acceptor(std::move(listeners), secret(), {});
    Deadline deadline(options_.start_timeout);
    for (double log_after = kFirstLogSeconds; std::ssize(arrivals_) < options_.size && !deadline.passed();) {
      if (auto caller = acceptor.next(deadline.within(log_after), options_.interrupt)) {
        admit(std::move(caller->socket));
        if (!find_conflict().empty()) deadline = deadline.within(kMessageSeconds);
      } else if (!deadline.passed()) {
        log(own_name(), " is waiting on port ", options_.port, " for ", ranks_text(missing()));
        log_after *= 2;
      }
    }
    return acceptor.refused();
  }

  void admit(Socket socket) {
    try {
      const std::string message = socket.receive_message(kMaxCardBytes, Deadline(kMessageSeconds));
      Reader reader(message);
      Arrival arrival{
          .rank = reader.get<int>(), .size = reader.get<int>(), .host = reader.get_text(), .card = {reader.get_text()}};
      if (const Address address = socket.peer_address(); !address.is_loopback()) arrival.card.seen_at = address.host();
      arrival.socket = std::move(socket);
      // A rank says nothing more, so a readable socket is one whose process has gone, perhaps to start again.
      std::erase_if(arrivals_, [](const Arrival& old) { return old.socket && old.socket.wait_readable(Deadline(0)); });
      arrivals_.push_back(std::move(arrival));
    } catch (const Error& error) {
      log(own_name(), " dropped a connection while the job started: ", error.what());
    }
  }

  [[nodiscard]] std::vector<int> missing() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < options_.size; ++rank) {
      if (std::ranges::count(arrivals_, rank, &Arrival::rank) == 0) ranks.push_back(rank);
    }
    return ranks;
  }

  [[nodiscard]] std::vector<std::string> find_conflict() const {
    std::vector<std::string> conflicts;
    std::map<int, std::vector<std::string>> claims;
    for (const Arrival& arrival : arrivals_) {
      claims[arrival.rank].push_back(arrival.host);
      if (arrival.size != options_.size) {
        conflicts.push_back(cat("rank ", arrival.rank, " (", arrival.host, ") expects ", arrival.size,
                                " ranks but rank 0 expects ", options_.size));
      }
    }
    for (const auto& [rank, hosts] : claims) {
      if (hosts.size() > 1) {
        conflicts.push_back(cat("rank ", rank, " is claimed by ", hosts.size(), " processes (on ", join(hosts), ")"));
      }
    }
    return conflicts;
  }

  [[nodiscard]] std::string find_problem() const {
    auto problems = find_conflict();
    if (const auto ranks = missing(); !ranks.empty()) {
      problems.push_back(ranks_text(ranks) + " never came" +
                         (problems.empty() ? cat(" in ", options_.start_timeout, " s (COVEY_START_TIMEOUT)") : ""));
    }
    return problems.empty() ? "" : cat("the job on port ", options_.port, " cannot start: ", join(problems, "; "));
  }

  [[nodiscard]] std::string own_name() const { return cat("rank ", options_.rank, " (", options_.host, ")"); }

  GroupOptions options_;
  std::vector<Arrival> arrivals_;
};

}  // namespace

std::shared_ptr<Rendezvous> make_tcp_rendezvous(const GroupOptions& options) {
  return std::make_shared<TcpRendezvous>(options);
}

}  // namespace covey
