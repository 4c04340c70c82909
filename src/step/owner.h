#pragma once

#include "covey/training.h"
#include "kernels/update.h"
#include "worker/report.h"
#include "worker/worker.h"

namespace covey {

/// Whose gradients go into a step.
struct Contributions {
  Combine combine = Combine::mean;
  std::span<const double> weights;                       ///< By rank.
  std::span<const std::span<const std::uint8_t>> forms;  ///< A `GradientForm`, by rank and then by parameter.
  bool reduced = false;                                  ///< Each worker's own arena holds the combined gradient.
  std::span<const Report> reports;

  [[nodiscard]] bool counts(std::size_t rank, std::size_t parameter, GradientForm least) const {
    return forms[rank][parameter] >= least && (reduced || weights[rank] != 0);
  }
  [[nodiscard]] Op op() const {
    if (reduced || (combine != Combine::min && combine != Combine::max)) return Op::sum;
    return combine == Combine::min ? Op::min : Op::max;
  }
};

/// One worker's work on the pieces that it owns.
class Owner {
 public:
  explicit Owner(Worker& worker) : worker_(worker), rank_(worker.group.rank()), benches_(worker.threads) {}

  /// Whether anyone who counts has a gradient for it.
  [[nodiscard]] static bool is_used(const Contributions& from, std::size_t parameter);

  /// This worker's part of the combined gradient's squared norm. update() must follow.
  double squared_norm(const Contributions& from, std::size_t parameter);
  /// Writes the combined gradient to every worker's arena. Collective for a split parameter.
  void publish_gradient(const Contributions& from, std::size_t parameter);
  /// Applies `rule` to the combined gradient times `scale`, and sends the new weights to whoever needs them.
  void update(const Contributions& from, std::size_t parameter, const Rule& rule, double scale);

 private:
  // What one thread works with.
  struct Bench {
    std::vector<kernels::Term> terms;
    std::vector<std::byte*> targets;
    std::array<Matrix, 2> rooms;

    std::byte* room(std::size_t index, const Piece& piece);
  };

  template <class Body>
  void for_each_owned(const Contributions& from, std::size_t parameter, Body body);
  void share_blocks(std::size_t parameter) const;

  Worker& worker_;
  int rank_;
  std::vector<Bench> benches_;
  std::vector<const Piece*> owned_;
  // A norm needs the products of factors before the update does, so they are kept in between.
  std::shared_ptr<net::Memory> kept_;
  std::vector<bool> is_kept_;
  bool keeping_ = false;
};

}  // namespace covey
