#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

namespace covey {

struct SamplerOptions {
  std::int64_t batch_size = 1;  ///< The global batch, over all workers.
  bool shuffle = false;
  std::uint64_t seed = 0;
  bool drop_last = false;
  std::vector<double> shares;  ///< Each worker's part of a batch, in any unit; if empty, equal until reshare().
  bool own_data = false;       ///< Each worker has a data set of its own, and takes the whole of every batch.
  /// If each worker has its own part of the data set, these are the parts' sizes. A worker's share of every batch then
  /// follows the size of its part, and indices count within that part.
  std::vector<std::int64_t> parts;
  /// Each share is a multiple of this. What is left over of a short last batch goes to the last worker that has a
  /// share.
  std::int64_t multiple_of = 1;
};

struct Position {
  std::int64_t epoch = 0;
  std::int64_t offset = 0;  ///< Samples of this epoch that have been handed out.

  auto operator<=>(const Position&) const = default;
};

/// One worker's share of a global batch.
struct Share {
  std::vector<std::int64_t> indices;  ///< It may be empty.
  std::int64_t total = 0;             ///< Samples in the global batch.
};

/// Deals out global batches that depend on the seed and the epoch, and never on the number of workers.
/// No sample is repeated to fill a batch.
class Sampler {
 public:
  Sampler(int rank, int size, std::int64_t samples, SamplerOptions options);

  /// Returns the next share, or nothing at the end of an epoch. The call after that begins the next epoch.
  std::optional<Share> next();
  /// Returns the share of the batch that begins at `position`, without advancing the sampler.
  std::optional<Share> at(Position position);

  [[nodiscard]] Position position() const { return position_; }
  void seek(Position position);
  [[nodiscard]] std::int64_t samples() const { return samples_; }
  [[nodiscard]] std::int64_t batches_per_epoch() const;
  [[nodiscard]] const SamplerOptions& options() const { return options_; }
  /// Takes over a saved run's order and position.
  void resume(std::uint64_t seed, Position position);

  /// Changes the shares of the batches from `from` on, which no worker may have dealt yet.
  void reshare(Position from, std::vector<double> shares);
  /// Returns a position past the start of every batch that next() or at() has dealt.
  [[nodiscard]] Position dealt() const { return dealt_; }
  [[nodiscard]] const std::vector<double>& latest_shares() const { return shares_.rbegin()->second; }
  void fix_shares() { fixed_ = true; }
  [[nodiscard]] bool has_fixed_shares() const { return fixed_; }

 private:
  int rank_;
  std::int64_t samples_;
  SamplerOptions options_;
  bool fixed_;
  std::map<Position, std::vector<double>> shares_;
  Position dealt_;
  Position position_;
  std::vector<std::int64_t> order_;
  std::int64_t order_epoch_ = -1;
};

}  // namespace covey
