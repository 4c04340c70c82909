#pragma once

#include "server/remote.h"
#include "worker/local_gradients.h"

namespace covey {

/// Streams one worker's gradients to the servers in synchronous *rounds*. In a round, every worker pushes every chunk
/// once, from the last to the first.
///
/// A round sets off during the backward pass, on the guess that each gradient is final and that the workers will count
/// by their samples. The reports show whether all guessed right. If not, they finish the round with nothing and begin
/// anew.
class SumStream {
 public:
  /// If `sums` is not null, the servers' answers go there, in the arena's layout.
  SumStream(const Arena& arena, const LocalGradients& gradients, server::Remote& remote, std::byte* sums, bool guesses);

  void send(std::size_t parameter);

  void describe(Report& own, std::span<const std::uint8_t> forms);
  /// Pushes the rest of the round, once after each swap of reports. Returns the factor that turns the servers' mean
  /// into the gradient.
  double complete(const Contributions& from, std::span<const Report> reports, int rank);
  void end_step();

  /// These two may be called only after complete().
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

  std::vector<std::uint8_t> answered_;  // It has a flag for each chunk, and the client's lock guards it.
  std::vector<double> squares_;
};

}  // namespace covey
