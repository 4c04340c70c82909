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
    std::string key;  ///< Without a key, the server listens on loopback only.
    net::PortRange ports;
    double timeout = 30;
    std::shared_ptr<Table> only_table;  ///< If it is null, workers may open any tables.
    bool tls = false;
  };

  explicit Server(Settings settings);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  [[nodiscard]] int port() const { return port_; }
  /// Returns the address at which a worker on the same host reaches the server on `port`.
  static net::Address local_address(int port);

  struct Attendance {
    std::size_t present = 0;
    bool any_came = false;
    std::string fault;  ///< What happened to the first worker that left without a goodbye.
  };
  /// Returns once some workers have come and all have left, or after `seconds`.
  Attendance attendance(double seconds = 0);

 private:
  struct Connection {
    Guest guest;
    std::shared_ptr<Table> table;
    std::optional<std::string> ending;  // It is set when the connection ends, and holds the fault, if any.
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
