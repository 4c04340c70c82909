#pragma once

#include "group/communicator.h"
#include "kernels/product.h"
#include "state/slices.h"

namespace covey {

/// Keeps gradients as sufficient factors until the step, when the weight of each worker is known.
///
/// A *term* is the two factors of one worker's rows in one backward pass through a layer. That worker, its *origin*,
/// decides whether the pass still counts and how much. Another may *hold* the term: in a split layer, each worker holds
/// its block's part of everyone's. Holders copy their factors into the same place of a window at each worker that owns
/// the same block, at once; a table of the terms follows just before the reports.
class FactorBuffer {
 public:
  static constexpr std::size_t kMaxEntries = 32768;
  /// The passes of a step may fill this many bytes, or the model's size if that is larger.
  static constexpr std::size_t kLeastCapacity = 1024 * kMiB;

  FactorBuffer(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Arena& arena, const Pieces& pieces);
  FactorBuffer(const FactorBuffer&) = delete;
  FactorBuffer& operator=(const FactorBuffer&) = delete;
  ~FactorBuffer();

  /// Reserves memory, which is freed when the last copy of the matrix goes. Returns nothing if the buffer is full.
  std::optional<Matrix> reserve(std::size_t rows, std::size_t columns, DType dtype);
  void send(std::size_t parameter, const Matrix& reserved) const;

  /// Registers a pass whose origin is this worker. Numbers rise, and all workers agree on a split layer's.
  void open_pass(std::size_t parameter, std::uint64_t number);
  void hold(std::size_t parameter, int origin, std::uint64_t number, Matrix left, Matrix right);
  void scale_passes(std::size_t parameter, double ratio);
  void drop_passes(std::size_t parameter);
  /// The number of this worker's oldest pass through a split layer that still counts, or `otherwise`.
  [[nodiscard]] std::uint64_t oldest_split_pass(std::uint64_t otherwise) const;
  void forget_split_passes(int origin, std::uint64_t before);
  /// Returns this worker's own factors of a parameter that is not split.
  [[nodiscard]] std::vector<kernels::Factors> own_factors(std::size_t parameter) const;

  /// Every worker calls the first before each swap of reports, and the second after it.
  void publish_table();
  void read_tables();
  /// These two use the tables that were last read. `weights` is indexed by origin.
  [[nodiscard]] std::vector<kernels::Factors> factors(std::size_t parameter, std::span<const double> weights) const;
  [[nodiscard]] bool is_finite(int origin) const { return finite_[origin]; }

 private:
  // A line of a table: a pass of its sender, or a term that the sender holds.
  struct Line {
    std::uint32_t parameter;
    std::int32_t origin;
    std::uint64_t number;
    double scale;
    std::uint64_t rows;
    std::uint64_t left;
    std::uint64_t right;
    std::uint32_t is_term;
    std::uint32_t finite;
  };
  struct Held {
    Line line;
    Matrix left;
    Matrix right;
  };
  struct Lease {
    std::size_t offset;
    std::size_t bytes;
    std::weak_ptr<void> keeper;
  };
  struct Counted {
    int origin;
    kernels::Factors factors;
  };

  [[nodiscard]] std::size_t table_offset() const;
  [[nodiscard]] std::span<const Line> table_of(int rank) const;
  [[nodiscard]] kernels::Factors locate(int holder, const Line& term) const;
  void put(int rank, std::span<const std::byte> bytes) const;

  std::shared_ptr<Communicator> communicator_;
  std::uint64_t id_;
  const Arena& arena_;
  const Pieces& pieces_;
  std::vector<std::shared_ptr<net::Memory>> books_;  // Each holder has one, unless no parameter has factors.
  std::vector<Lease> leases_;
  std::vector<Line> passes_;
  std::vector<Held> held_;
  std::uint64_t tables_ = 0;
  std::vector<std::vector<Counted>> counted_;
  std::vector<bool> finite_;
};

}  // namespace covey
