#pragma once

#include "server/remote.h"
#include "worker/local_gradients.h"

namespace covey {

/// One worker's part in synchronous *rounds*, in each of which every worker pushes every chunk once, the last first.
///
/// A round sets off during the backward pass, on the guess that each gradient is final and that the workers will count
/// by their samples. The reports show whether all guessed right. If not, they finish the round with nothing and begin
/// anew.
class SumStream {
 public:
  /// With `sums`, the servers' answers go there, laid out as the arena.
  SumStream(const Arena& arena, const LocalGradients& gradients, server::Remote& remote, std::byte* sums, bool guesses);

  void send(std::size_t parameter);

  void describe(Report& own, std::span<const std::uint8_t> forms);
  /// Pushes what is left, once after each swap of reports. Returns the factor that makes the servers' mean the
  /// gradient.
  double complete(const Contributions& from, std::span<const Report> reports, int rank);
  void end_step();

  /// These are for a round that has been completed.
  void wait_for(std::size_t chunk);
  [[nodiscard]] double squared_norm(std::size_t chunk) const { return squares_[chunk]; }

 private:
  void push_next(bool has_gradient, double weight, bool copies);
  void begin_anew();

  const Arena& arena_;
  const LocalGradients& gradients_;
  server::Remote& remote_;
  std::byte* sums_;
  bool guesses_;

  std::size_t left_;  // The parameters before this one have yet to be pushed.
  std::vector<bool> is_ready_;
  std::vector<bool> pushed_;
  std::vector<bool> expected_;
  double early_weight_ = 0;
  bool stale_ = false;
  std::optional<double> factor_;

  std::vector<std::uint8_t> answered_;  // By chunk, under the client's lock.
  std::vector<double> squares_;
};

}  // namespace covey
