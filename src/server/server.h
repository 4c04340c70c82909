#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <thread>

#include "server/table.h"

namespace covey::server {

/// Listens for workers and serves their tables, on threads of its own.
class Server {
 public:
  struct Settings {
    std::string key;  ///< Without one, it listens on loopback only.
    net::PortRange ports;
    double timeout = 30;
    std::shared_ptr<Table> only_table;  ///< Otherwise workers make tables as they like.
    bool tls = false;
  };

  explicit Server(Settings settings);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  [[nodiscard]] int port() const { return port_; }
  /// The same server, for a worker on its host.
  static net::Address local_address(int port);

  struct Attendance {
    std::size_t present = 0;
    bool any_came = false;
    std::string fault;  ///< Of the first that went without a goodbye.
  };
  /// As soon as none is present and any came, or after `seconds`.
  Attendance attendance(double seconds = 0);

 private:
  struct Connection {
    Guest guest;
    std::shared_ptr<Table> table;
    std::optional<std::string> ending;  // Its fault, or nothing much after a goodbye.
  };

  void accept(std::vector<net::Socket> listeners);
  void run();
  void listen_to(Connection& connection);
  void open(Connection& connection, const Message& request);
  void end(Connection& connection, const std::string& fault);

  Settings settings_;
  int port_ = 0;
  net::Waker waker_;
  std::list<Connection> connections_;
  std::map<std::uint64_t, std::shared_ptr<Table>> tables_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<net::Socket> arrivals_;
  Attendance attendance_;
  std::atomic<bool> stopping_ = false;
  std::thread acceptor_;
  std::thread thread_;
};

}  // namespace covey::server
