#pragma once

#include "server/chunks.h"

namespace covey::server {

/// What a server does with the pushes of a round.
enum class Duty : std::uint8_t {
  reduce,  ///< Answers with their mean, and keeps nothing.
  hold,    ///< Keeps their mean for `apply`, and answers with its squared norm.
  update
};

/// Who waits for whom. The table's first server decides.
struct Waiting {
  enum class Kind : std::uint8_t { paced, rounds, sampled };

  Kind kind = Kind::paced;
  std::int64_t staleness = 0;   ///< Under `paced`, the bound on staleness; 0 for none.
  std::int64_t warm_start = 0;  ///< Under `paced`, the steps that the first seat takes alone.
  std::int64_t backups = 0;     ///< Under `rounds`, how many seats a round does not wait for.
  double fraction = 1;          ///< Under `sampled`, the probability that a round samples a client.
  double round_seconds = 0;     ///< Under `sampled`, the time limit of a round; 0 for none.
};

struct Privacy {
  double clip = 0;   ///< The largest norm of one client's change; 0 for no privacy.
  double noise = 0;  ///< The noise's standard deviation, in units of `clip`.
  double delta = 0;
  double budget = 0;  ///< The most epsilon that may be spent; 0 for no limit.
};

/// All that the workers of a table must agree on.
struct Spec {
  static constexpr int kMaxSeats = 4096;
  static constexpr int kMaxServers = 4096;
  static constexpr std::size_t kMaxTensors = 100'000;
  static constexpr std::size_t kMaxBytes = 256 * kKiB * kMiB;

  std::uint64_t id = 0;
  int servers = 1;
  int seats = 1;  ///< With sampled clients, more may come.
  Duty duty = Duty::update;
  Op op = Op::sum;
  Waiting waiting;
  Privacy privacy;
  std::vector<Extent> tensors;
  std::string terms;                      ///< Anything else that must match, in lines that an error can quote.
  Compression codec = Compression::none;  ///< It compresses changes to float32 values, in both directions.

  [[nodiscard]] bool survives_losses() const { return waiting.kind == Waiting::Kind::sampled; }
  [[nodiscard]] std::string encode() const;
  /// Throws for a spec that exceeds the limits above.
  static Spec decode(std::string_view bytes);
};

}  // namespace covey::server
