#pragma once

#include "server/remote.h"

namespace covey {

/// Tracks how the weights of a group that takes its own steps differ from the servers' last answer.
///
/// A chunk's *snapshot* is the weights as they were pushed. When the answer has landed in the mirror, the weights
/// become that plus whatever they have gained since the snapshot, so no step is lost or counted twice.
class Deltas {
 public:
  Deltas(std::byte* weights, const server::Mirror& mirror, const server::Chunks& chunks, bool is_sparse)
      : weights_(weights), mirror_(mirror), chunks_(chunks), is_sparse_(is_sparse) {}

  void snapshot(std::size_t index);
  /// Returns the mirror minus the snapshot, which has the sign of a gradient.
  [[nodiscard]] server::Message change(std::size_t index, double scale = 1) const;
  /// Returns the change in fewer bits, where that is smaller. Error feedback adds the rounding error to the chunk's
  /// next change.
  [[nodiscard]] server::Message encoded_change(std::size_t index, Compression codec);
  void forget_residuals() { residuals_ = make_room(); }
  void merge(std::size_t chunk);
  /// After a merge, lets a later answer be merged with no snapshot in between.
  void rebase(std::size_t index);
  /// Multiplies what the weights have gained since the snapshot, or since the mirror's values.
  void scale_gains(std::size_t chunk, bool since_snapshot, double factor);

 private:
  [[nodiscard]] std::shared_ptr<net::Memory> make_room() const {
    return net::Memory::make_private(chunks_.bytes, is_sparse_);
  }
  void set_weights(const server::Chunk& chunk, const std::byte* base, const std::byte* since, double factor);

  std::byte* weights_;
  const server::Mirror& mirror_;
  const server::Chunks& chunks_;
  bool is_sparse_;
  std::shared_ptr<net::Memory> snapshots_ = make_room();
  std::shared_ptr<net::Memory> residuals_ = make_room();
};

/// Packs `scale` * (`from` - `to`) as a gradient.
server::Message pack_difference(const server::Chunk& chunk, const std::byte* from, const std::byte* to, double scale);

/// Returns the servers' rule for each tensor. By default it adds the changes as they are; otherwise it is an outer SGD.
std::vector<Rule> outer_rules(std::size_t tensors, double lr = 1, double momentum = 0);

}  // namespace covey
