#pragma once

#include "server/remote.h"

namespace covey {

/// What a group that takes its own steps has to tell the servers: how its weights differ from their last answer.
///
/// A chunk's *snapshot* is the weights as they were pushed. When the answer has landed in the mirror, the weights
/// become that plus whatever they have gained since the snapshot, so no step is lost or counted twice.
class Deltas {
 public:
  Deltas(std::byte* weights, const server::Mirror& mirror, const server::Chunks& chunks)
      : weights_(weights),
        mirror_(mirror),
        chunks_(chunks),
        snapshots_(net::Memory::make_private(chunks.bytes)),
        residuals_(net::Memory::make_private(chunks.bytes)) {}

  void snapshot(std::size_t index);
  /// From the snapshot back to the mirror, which is the way that a gradient points.
  [[nodiscard]] server::Message change(std::size_t index, double scale = 1) const;
  /// The same with fewer bits, where that is smaller. Error feedback adds the rounding error to the chunk's next
  /// change.
  [[nodiscard]] server::Message encoded_change(std::size_t index, Compression codec);
  void forget_residuals() { residuals_ = net::Memory::make_private(chunks_.bytes); }
  void merge(std::size_t chunk);
  /// After a merge, lets a later answer be merged with no snapshot in between.
  void rebase(std::size_t index);
  /// Multiplies what the weights have gained since the snapshot, or since the mirror's values.
  void scale_gains(std::size_t chunk, bool since_snapshot, double factor);

 private:
  void set_weights(const server::Chunk& chunk, const std::byte* base, const std::byte* since, double factor);

  std::byte* weights_;
  const server::Mirror& mirror_;
  const server::Chunks& chunks_;
  std::shared_ptr<net::Memory> snapshots_;
  std::shared_ptr<net::Memory> residuals_;
};

/// `scale` times `from` less `to`, as a gradient.
server::Message pack_difference(const server::Chunk& chunk, const std::byte* from, const std::byte* to, double scale);

/// For servers, by tensor: adding the changes as they are, or with an outer optimizer.
std::vector<Rule> outer_rules(std::size_t tensors, double lr = 1, double momentum = 0);

}  // namespace covey
