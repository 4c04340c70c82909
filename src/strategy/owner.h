#pragma once

#include "covey/training.h"
#include "kernels/update.h"
#include "state/optimizer_state.h"
#include "strategy/gradient_exchange.h"

namespace covey {

/// Whose gradients go into a step.
struct Contributions {
  Combine combine = Combine::mean;
  std::span<const double> weights;                        ///< By rank.
  std::span<const std::span<const std::uint8_t>> exists;  ///< By rank, then by parameter.
  bool reduced = false;                                   ///< Each worker's own arena holds the combined gradient.
};

/// One worker's work on the pieces that it owns.
class Owner {
 public:
  Owner(int rank, const Arena& arena, const Pieces& pieces, Replicas& replicas,
        std::vector<GradientExchange*> exchanges);

  /// Whether anyone who counts has a gradient for it.
  [[nodiscard]] static bool is_used(const Contributions& from, std::size_t parameter);

  /// Of the owned part of the combined gradient.
  double squared_norm(const Contributions& from, std::size_t parameter);
  /// Writes the combined gradient to every worker's arena.
  void publish_gradient(const Contributions& from, std::size_t parameter);
  /// Applies `rule` to the combined gradient times `scale`, and writes the new weights to every worker's arena.
  void update(const Contributions& from, std::size_t parameter, const Rule& rule, double scale, OptimizerState& state);

 private:
  template <class Body>
  void for_each_owned(const Contributions& from, std::size_t parameter, Body body);

  int rank_;
  const Arena& arena_;
  const Pieces& pieces_;
  Replicas& replicas_;
  std::vector<GradientExchange*> exchanges_;
  std::vector<kernels::Term> terms_;
  std::vector<std::byte*> targets_;
};

}  // namespace covey
