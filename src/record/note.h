#pragma once

#include <map>
#include <string>
#include <vector>

#include "covey/training.h"
#include "net/meter.h"

namespace covey::record {

constexpr std::string_view kSecondsPerStep = "seconds_per_step";
constexpr std::string_view kSamplesPerSecond = "samples_per_second";
/// A loop may log these two at every step. The record keeps only as many points as their curves need.
constexpr std::string_view kFractionDone = "fraction_done";
constexpr std::string_view kLearningRate = "lr";

/// Where a worker's seconds went. `transfer` is the part of its waits that would remain if all computed equally fast.
struct Effort {
  double steps = 0;
  double compute = 0;
  double transfer = 0;
  double waiting = 0;

  [[nodiscard]] double seconds() const { return compute + transfer + waiting; }
  [[nodiscard]] double share_of(double Effort::* part) const { return seconds() > 0 ? this->*part / seconds() : 0; }
  void add(const Effort& other, double weight = 1);
};

/// Orders "rank 2" before "rank 10".
struct ByRank {
  bool operator()(const std::string& left, const std::string& right) const;
};
using Efforts = std::map<std::string, Effort, ByRank>;

Effort total_of(const Efforts& efforts);
Pace pace_of(const Efforts& efforts);

/// One interval of a trace, in seconds on its worker's own clock.
struct Span {
  std::string name;
  double began = 0;
  double ended = 0;
  std::int64_t step = 0;
  bool is_wait = false;
};

/// What a worker tells rank 0 about the time since its last note.
struct Note {
  std::string worker;
  std::string host;
  double sent_at = 0;
  Effort effort;
  double peak_memory = 0;  ///< In bytes, since the worker started.
  net::Traffic traffic;
  std::vector<Span> spans;

  [[nodiscard]] std::string encode() const;
  static Note decode(std::string_view bytes);
};

inline double seconds_on_clock(Clock::time_point moment) { return Seconds(moment.time_since_epoch()).count(); }

}  // namespace covey::record
