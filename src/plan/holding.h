#pragma once

#include <vector>

#include "base/matrix.h"

namespace covey {

/// Says who updates a parameter, which is seen as a matrix.
struct Holding {
  enum class Kind : std::uint8_t {
    sliced,    ///< Each piece has one owner, which sends the others its new weights, as in ZeRO-1.
    mirrored,  ///< Every worker updates all of it.
    split,     ///< Every worker has, uses and updates one block of it, as in tensor parallelism.
    staged     ///< One stage of each pipeline has, uses and updates all of it. The other ranks' blocks are empty.
  };
  enum class Factors : std::uint8_t { none, product, numbered_rows };

  Kind kind = Kind::sliced;
  Factors factors = Factors::none;  ///< Pieces are whole rows, except when sliced without factors.
  std::size_t rows = 0;
  std::size_t columns = 1;
  std::vector<Block> blocks;  ///< Each rank's block, unless the parameter is replicated.
  std::vector<int> line;      ///< The ranks, this one among them, whose blocks make up the whole.

  [[nodiscard]] bool is_split() const { return kind == Kind::split; }
  [[nodiscard]] bool is_staged() const { return kind == Kind::staged; }
  /// Whether every worker has the parameter's present weights.
  [[nodiscard]] bool is_replicated() const { return !is_split() && !is_staged(); }
  [[nodiscard]] Block block(int rank) const { return is_replicated() ? Block{0, rows, 0, columns} : blocks[rank]; }
  [[nodiscard]] bool is_held_by(int rank) const { return block(rank).count() > 0; }
  /// Returns `count` rows of a rank's block, from `first_row` on.
  [[nodiscard]] Block block(int rank, std::size_t first_row, std::size_t count) const {
    const Block all = block(rank);
    return {all.first_row + first_row, count, all.first_column, all.columns};
  }
  [[nodiscard]] Matrix whole(std::byte* data, DType dtype) const { return {data, rows, columns, dtype}; }
};

}  // namespace covey
