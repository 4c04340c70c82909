#pragma once

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "base/time.h"

namespace covey::net {

/// Bytes, by the names of their sender and their receiver.
using Traffic = std::map<std::pair<std::string, std::string>, double>;

/// Measures one rank's waiting time and traffic for the run's record, unless its mode is off. It is thread-safe.
class Meter {
 public:
  enum class Mode : std::uint8_t { off, totals, trace };
  /// What a wait was for: a `call` between ranks, a `server`, or the `gate` at which servers hold back a fast worker.
  enum Cause : std::uint8_t { call, server, gate };

  struct Wait {
    Clock::time_point began;
    Clock::time_point ended;
    std::string name;
  };
  struct Reading {
    std::array<double, 3> seconds{};  ///< By cause.
    double lead = 0;                  ///< How much longer than this worker the slowest one computed.
    std::vector<Wait> waits;          ///< Only in a trace.
  };

  /// Returns the previous mode.
  Mode set_mode(Mode mode) { return mode_.exchange(mode); }
  [[nodiscard]] Mode mode() const { return mode_; }

  /// Records a wait that has just ended. `name` is called only when tracing.
  template <class Name>
  void add_wait(Cause cause, Clock::time_point began, const Name& name) {
    constexpr std::size_t kMaxWaitsInAStep = 4096;
    if (mode_ == Mode::off) return;
    const auto ended = Clock::now();
    const std::scoped_lock lock(mutex_);
    reading_.seconds[cause] += Seconds(ended - began).count();
    if (mode_ == Mode::trace && reading_.waits.size() < kMaxWaitsInAStep)
      reading_.waits.push_back({began, ended, std::string(name())});
  }

  void add_lead(double seconds) {
    if (mode_ == Mode::off) return;
    const std::scoped_lock lock(mutex_);
    reading_.lead += seconds;
  }

  void add_bytes(const std::string& from, const std::string& to, std::size_t bytes) {
    if (mode_ == Mode::off || bytes == 0) return;
    const std::scoped_lock lock(mutex_);
    traffic_[{from, to}] += static_cast<double>(bytes);
  }

  /// Both give what has been added since they were last called.
  Reading take_reading() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(reading_, {});
  }
  Traffic take_traffic() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(traffic_, {});
  }

 private:
  std::atomic<Mode> mode_ = Mode::off;
  std::mutex mutex_;
  Reading reading_;
  Traffic traffic_;
};

}  // namespace covey::net
