#pragma once

#include <condition_variable>
#include <map>
#include <thread>

#include "net/progress_engine.h"
#include "server/window.h"

namespace covey::server {

struct Endpoint {
  std::string host;
  int port = 0;
  bool may_be_local = true;  ///< Whether a Unix socket may replace loopback.
  std::string name;
};

/// A worker's connections to a set of servers, which a thread of its own drives.
///
/// That thread calls every callback with `lock()` held. After the first failure it calls none, and every wait throws.
class Client {
 public:
  using Fill = std::function<Message()>;
  using OnAnswer = std::function<void(const Message&)>;

  /// Pushes wait for other workers, so they have a window of their own. Notes need none, and overtake the rest.
  enum Lane : std::uint8_t { notes, pulls, pushes };

  struct Request {
    Lane lane = notes;
    std::size_t cost = 0;  ///< How much of the lane's window it takes.
    Fill fill;             ///< It is called only when the request leaves, so a queue holds no data and nothing stale.
    OnAnswer on_answer;    ///< It is empty if the request gets no answer.
  };

  /// Waits for the servers to come up. With `shares_fate`, a failure here fails the engine's job and the other way
  /// round.
  Client(net::ProgressEngine& engine, std::span<const Endpoint> servers, bool shares_fate);
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client() { close(true); }

  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(mutex_); }
  [[nodiscard]] int size() const { return static_cast<int>(peers_.size()); }

  void send(int server, Request request);
  /// Sends `make(server)` to every server, and waits for their answers.
  std::vector<Message> ask_all(const std::function<Message(int)>& make, std::string_view during);
  /// While pushes are held, none of them leaves or has its `fill` called.
  void hold_pushes(bool hold);
  /// `tick` is called about ten times a second.
  void set_tick(std::function<void()> tick);

  /// Call these without the lock.
  void wait(const std::function<bool()>& done, std::string_view during, net::Meter::Cause cause = net::Meter::server);
  void drain(Lane lane, std::string_view during);
  /// Throws after a failure.
  void check(std::string_view during);
  void close(bool orderly);

  [[nodiscard]] bool was_told_to_stop() const { return told_to_stop_; }

 private:
  struct Sent {
    Request request;
    Clock::time_point at;
  };
  struct Peer {
    std::string name;
    net::Channel channel;
    std::array<std::deque<Request>, 3> queues;
    std::array<Window, 3> windows;
    std::map<std::uint64_t, Sent> sent;
  };

  void run();
  bool send_one(Peer& peer);
  void listen_to(Peer& peer);
  void on_answer(Peer& peer, const Message& answer);
  void say_goodbye(std::span<net::Channel* const> channels);
  void give_up(const std::string& reason);

  net::ProgressEngine& engine_;
  bool shares_fate_;
  std::deque<Peer> peers_;
  net::Waker waker_;
  std::recursive_mutex mutex_;
  std::condition_variable_any changed_;
  std::array<std::size_t, 3> unfinished_{};
  std::uint64_t last_id_ = 0;
  std::function<void()> tick_;
  std::optional<std::string> failure_;
  bool orderly_ = false;
  bool held_ = false;
  std::atomic<bool> told_to_stop_ = false;
  std::thread thread_;
};

}  // namespace covey::server
