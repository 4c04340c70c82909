#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "base/elements.h"
#include "net/socket.h"

namespace covey::net {

enum class Notice : std::uint8_t {
  heartbeat,  ///< One byte: whether the sender is inside a call.
  goodbye,
  abort,    ///< The reason, as text.
  read,     ///< Region, offset, length.
  bytes,    ///< The answer to `read`; empty if the range does not exist.
  release,  ///< The sender will read this region no more.
  memory,   ///< Comes with a descriptor of shared memory.
  note      ///< For the record of a run.
};

constexpr std::size_t kMaxNoticeBytes = kMiB;

/// A second connection to each peer, with a thread of its own, so that neither bulk data nor a long computation
/// delays a heartbeat.
class Control {
 public:
  /// Called on the control thread, with no lock held.
  struct Listener {
    std::function<void(int peer, Notice notice, std::string_view payload, Fd descriptor)> on_notice;
    std::function<void(int peer)> on_closed;
    std::function<void(int peer)> on_silent;
  };

  /// `sockets` is indexed by rank, and this rank's own entry is empty.
  Control(std::vector<Socket> sockets, double timeout);
  Control(const Control&) = delete;
  Control& operator=(const Control&) = delete;
  ~Control() { stop(); }

  void start(Listener listener);
  void stop();

  /// Never blocks. A descriptor is duplicated, so the caller may close it.
  void send(int peer, Notice notice, std::string_view payload = {}, int descriptor = -1);
  void send_to_all(Notice notice, std::string_view payload = {});

  /// Heartbeats say whether their sender is inside a call. These set this rank's flag, and read it or a peer's.
  void set_inside_call(bool inside) { inside_call_.store(inside, std::memory_order_relaxed); }
  [[nodiscard]] bool inside_call() const { return inside_call_.load(std::memory_order_relaxed); }
  [[nodiscard]] bool inside_call(int peer) const { return peers_[peer].inside_call; }

 private:
  struct Outgoing {
    std::string bytes;
    Fd descriptor;
    std::size_t sent = 0;
  };
  struct Peer {
    Socket socket;
    std::deque<Outgoing> outgoing;  // Guarded by mutex_; the rest is the thread's own.
    std::string incoming;
    std::deque<Fd> descriptors;
    Clock::time_point heard;
    std::atomic<bool> watched = false;
    std::atomic<bool> inside_call = false;
  };

  void run();
  void beat();
  void read(int rank);
  void hand_over(int rank);
  static void flush(Peer& peer);

  double timeout_;
  std::vector<Peer> peers_;
  Listener listener_;
  std::mutex mutex_;
  Waker waker_;
  std::atomic<bool> inside_call_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace covey::net
