#pragma once

#include <atomic>
#include <list>
#include <thread>

#include "store/store.h"

namespace covey::store {

/// Opens a store in an SQLite file, or in ":memory:". Reopening a file restarts the time of every lease.
std::shared_ptr<Store> open_sqlite(const std::string& path);

/// Carries out one request of the wire format, and returns the answer.
std::string answer_request(Store& store, std::string_view request);

/// Serves a store to the holders of a key, on threads of its own.
class Server {
 public:
  /// A gateway that shares the port gets its callers through `to_gateway`.
  Server(std::shared_ptr<Store> store, std::vector<net::Socket> listeners, net::Secret secret,
         std::function<void(net::Socket)> to_gateway = {});
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  [[nodiscard]] int port() const { return port_; }

 private:
  struct Guest {
    net::Socket socket;
    std::thread thread;
    std::atomic<bool> gone = false;
  };

  void accept();
  void attend(Guest& guest);

  std::shared_ptr<Store> store_;
  int port_;
  std::function<void(net::Socket)> to_gateway_;
  std::unique_ptr<net::Acceptor> acceptor_;
  std::list<Guest> guests_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

std::shared_ptr<Store> connect_embedded(const net::Endpoint& server, const net::Secret& secret);

}  // namespace covey::store
