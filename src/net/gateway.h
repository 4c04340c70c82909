#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <map>
#include <thread>

#include "net/handshake.h"

namespace covey::net {

/// Connects the processes of one host with those of others through a single port, or none. See doors.h for their side.
///
/// A gateway keeps a *line*, which is an idle connection, to each peer that it can dial. To reach a peer, it dials it,
/// or asks over that peer's line to be called back, or else has a third host relay. It hands the connection over to
/// the processes at both ends, so only a relay sees their bytes.
class Gateway {
 public:
  struct Peer {
    std::string address;                 ///< Its gateway address.
    std::string name;                    ///< For messages.
    std::vector<std::string> endpoints;  ///< Each is HOST:PORT, and the best comes first.

    bool operator==(const Peer&) const = default;
  };

  /// What has come of dialling a peer. Until the first tries have ended, both are empty.
  struct Dialling {
    std::string endpoint;  ///< The one that answers.
    std::string problem;   ///< Says why none does, and what to open.
  };

  Gateway(std::string address, Secret secret);
  Gateway(const Gateway&) = delete;
  Gateway& operator=(const Gateway&) = delete;
  ~Gateway();

  /// Listens on the first free port of `ports`. If none is free, it takes any, since peers need not dial it.
  void listen(PortRange ports);
  /// In place of listen(): another Acceptor listens on `port`, and passes the callers for this gateway to admit().
  void share_port(int port) { port_ = port; }
  void admit(Socket caller);

  [[nodiscard]] int port() const { return port_; }

  /// It dials these from now on, and no others.
  void set_peers(const std::vector<Peer>& peers);
  /// By the peers' addresses.
  [[nodiscard]] std::map<std::string, Dialling> diallings() const;
  /// Whether the first tries to dial each peer have ended.
  [[nodiscard]] bool is_settled() const;

 private:
  struct Request;
  struct Contact {
    Peer peer;
    Clock::time_point since = Clock::now();
    std::map<std::size_t, std::string> problems;  // By the endpoint's index.
    std::string endpoint_of_line;
    std::optional<Address> last_answered;
    bool is_dropped = false;

    [[nodiscard]] Dialling dialling() const;
  };
  struct Line {
    Socket socket;
    std::mutex writing;
    bool is_hung_up = false;
  };

  void in_background(std::function<void()> body);
  void in_background(Socket socket, void (Gateway::*serve)(Socket));
  bool pause(double seconds, const Contact* contact = nullptr);
  std::string next_message(const Socket& socket, double seconds) const;

  void keep_line(Contact& contact, std::size_t index);
  void hold_line(Contact& contact, const Socket& line, const Address& address);
  void serve_line(Socket socket, const std::string& caller);

  void serve_process(Socket process);
  void serve_peer(Socket caller);
  void serve_connect(const Socket& caller, const Request& request);

  Socket call(const std::string& peer, Deadline deadline);
  Socket have_call_back(Line& line, Deadline deadline);
  Socket connect(const std::string& next, Request request, Deadline deadline);
  std::vector<std::string> ways_to(const std::string& peer, Deadline deadline);
  [[nodiscard]] bool has_line(const std::string& peer) const;
  [[nodiscard]] bool has_hung_up(const std::string& peer) const;

  std::string address_;
  Secret secret_;
  std::atomic<int> port_ = 0;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::shared_ptr<Contact>> contacts_;
  std::map<std::string, std::shared_ptr<Line>> lines_in_;
  std::map<std::string, Clock::time_point> hung_up_;  // When these gateways' lines closed with no farewell.
  std::map<std::string, Socket> call_backs_;          // By ticket. One that is awaited is empty.
  std::atomic<bool> stopping_ = false;
  struct Thread {
    std::thread thread;
    std::atomic<bool> has_ended = false;
  };
  std::mutex starting_;
  std::list<Thread> threads_;
};

}  // namespace covey::net
