#pragma once

#include "worker/worker.h"

namespace covey {

/// One worker's work on the pieces that it owns. Each parameter's exchange gives the terms of its gradient.
class Owner {
 public:
  explicit Owner(Worker& worker) : worker_(worker), rank_(worker.group.rank()), scratches_(worker.threads) {}

  /// Returns this worker's part of the combined gradient's squared norm. update() must follow.
  double squared_norm(const Contributions& from, std::size_t parameter);
  /// Writes the combined gradient to every worker's arena. Collective for a split parameter.
  void publish_gradient(const Contributions& from, std::size_t parameter);
  /// Applies `rule` to the combined gradient times `scale`, and sends the new weights to whoever needs them.
  void update(const Contributions& from, std::size_t parameter, const Rule& rule, double scale);

 private:
  template <class Body>
  void for_each_owned(const Contributions& from, std::size_t parameter, bool comes_again, Body body);
  void share_blocks(std::size_t parameter) const;

  Worker& worker_;
  int rank_;
  std::vector<Scratch> scratches_;  // By thread.
  std::vector<const Piece*> owned_;
};

}  // namespace covey
