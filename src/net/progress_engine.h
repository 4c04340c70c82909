#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "net/control.h"
#include "net/meter.h"
#include "net/peer_links.h"
#include "net/regions.h"
#include "net/router.h"

namespace covey::net {

/// Moves one rank's messages. Every wait either makes progress or throws. Any thread may call any method.
///
/// A thread that waits moves the frames itself: it spins briefly and then sleeps in poll(). While nobody waits, the
/// progress thread moves them. After the first failure nothing moves again, and every call throws.
class ProgressEngine {
 public:
  struct Settings {
    double timeout = 30;
    Interrupt interrupt;
    /// Called once, when the engine fails through another rank's fault.
    std::function<void()> on_peer_failure;
    /// The remaining settings are for connections to servers.
    std::string key;
    PortRange ports;
    double start_timeout = 300;
    bool shared_memory = true;
    std::vector<std::string> servers;
    bool tls = false;
  };

  /// An object of a higher layer that must be closed when this rank leaves the job.
  class Extension {
   public:
    enum class Ending : std::uint8_t { orderly, peer_fault, own_fault };
    virtual ~Extension() = default;
    virtual void close(Ending ending) = 0;
  };

  /// Takes the notes that ranks send to rank 0.
  class NoteReader {
   public:
    virtual ~NoteReader() = default;
    /// It must not wait, since heartbeats share its thread.
    virtual void hear(std::string_view note) = 0;
    /// The process may end once this returns. `failure` is empty if there was none.
    virtual void settle(const std::string& failure, bool is_of_a_peer) = 0;
  };

  ProgressEngine(PeerLinks peers, Settings settings);
  ProgressEngine(const ProgressEngine&) = delete;
  ProgressEngine& operator=(const ProgressEngine&) = delete;
  ~ProgressEngine();

  void start(const std::shared_ptr<Operation>& operation);
  void wait(const Operation& operation);
  /// Does start() and wait() without waking the progress thread in between.
  void run(const std::shared_ptr<Operation>& operation);
  /// Throws if the operation can no longer finish.
  bool is_done(const Operation& operation);
  /// Runs `change` on the router, to put or to open and close windows. Does nothing after a failure.
  void with_router(const std::function<void(Router&)>& change);

  /// Fails every call, here and on all other ranks.
  void abort(const std::string& reason);
  /// Tells the peers that this rank is leaving. Waits until they have its last frames and need its regions no more.
  void close();
  /// These serve waits outside the engine. In order, they throw the engine's failure, report a peer's failure, and run
  /// the settings' interrupt.
  void check(std::string_view during);
  void fail_through_peer(const std::string& reason);
  void heed_interrupt();

  /// It never waits, and a note that cannot be delivered is dropped.
  void send_note(std::string_view note);
  void read_notes(std::shared_ptr<NoteReader> reader);
  /// Returns the meter's traffic together with this rank's own frames, and resets both.
  Traffic take_traffic();

  [[nodiscard]] bool usable();
  /// Returns why the engine failed, or an empty string while it is usable.
  [[nodiscard]] std::string failure();
  [[nodiscard]] bool is_inside_call() const { return control_.inside_call(); }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  /// A numeric address that leads to that rank's host.
  [[nodiscard]] const std::string& address_of(int rank) const { return addresses_[rank]; }
  /// Returns the total time that this rank has spent waiting for other ranks.
  [[nodiscard]] double seconds_waited();

  Regions& regions() { return regions_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const std::string& name(int rank) const { return names_[rank]; }
  [[nodiscard]] int island(int rank) const { return islands_[rank]; }
  /// True in a child made by fork(), which has the engine's memory and none of its threads.
  [[nodiscard]] bool is_forked_copy() const;

  std::unique_ptr<Extension> extension;
  Meter meter;

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct PeerState {
    bool said_goodbye = false;
    std::optional<Clock::time_point> gone_at;
    std::optional<Clock::time_point> stranded_at;
  };
  struct Failure {
    enum class Kind : std::uint8_t { local, peer, mismatch } kind;
    std::string reason;
  };

  void begin(const std::shared_ptr<Operation>& operation);
  void wait_locked(Lock& lock, const Operation& operation);
  void drive(Lock& lock, const Operation& operation);
  void run_progress_thread();
  bool pump(bool drain);
  void sleep(Lock& lock, bool drain, double seconds);
  void hand_to_progress_thread();
  void check_peers();
  void check_interrupt(Lock& lock);
  void check_for_region_wait(int peer);
  void deliver_note(std::string_view note);
  void log_stall(const Operation& operation, double seconds);
  void on_notice(int peer, Notice notice, std::string_view payload, Fd descriptor);
  void fail_all(Failure::Kind kind, const std::string& reason, bool tell_peers = true);
  [[noreturn]] void throw_failure(std::string_view during) const;

  int rank_;
  int pid_;
  Settings settings_;
  std::vector<std::string> names_;
  std::vector<std::string> addresses_;
  std::vector<int> islands_;
  Router router_;
  Control control_;
  Regions regions_;
  Waker waker_;

  std::mutex mutex_;
  std::condition_variable work_for_thread_;
  std::condition_variable poll_ended_;
  std::vector<PeerState> peers_;
  std::optional<Failure> failure_;
  std::shared_ptr<NoteReader> note_reader_;
  std::vector<pollfd> entries_;
  Deadline next_probe_{0};
  int waiters_ = 0;
  double seconds_waited_ = 0;
  bool polling_ = false;
  bool closed_ = false;
  std::thread progress_thread_;
};

}  // namespace covey::net
