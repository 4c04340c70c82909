#pragma once

#include <optional>
#include <span>
#include <vector>

#include "plan/holding.h"
#include "state/arena.h"

namespace covey {

constexpr std::size_t kMaxSliceBytes = 256 * kKiB;

/// Who owns each slice of `slice_bytes`; the last slice may be short.
struct SliceMap {
  std::size_t slice_bytes = 0;
  std::vector<int> owners;
};

/// Deals slices in stripes, so that every link has work throughout a backward pass, and in proportion to `shares`.
/// `slice_bytes` is whole cache lines, or 0 for what suits a CPU.
SliceMap deal_slices(std::size_t bytes, std::span<const double> shares, std::size_t slice_bytes = 0);

/// What one owner updates in one go. Offsets and lengths are in bytes and are whole cache lines.
struct Piece {
  int owner = 0;
  std::size_t offset = 0;  ///< In the arena; of a split parameter, as if the owner's block lay in its place.
  std::size_t bytes = 0;
  std::size_t owned_offset = 0;  ///< Among its owner's pieces, laid end to end.
  std::size_t state_offset = 0;  ///< The same, for one slot of optimizer state.
  std::size_t first_row = 0;     ///< Within its owner's block, if it is whole rows.
  std::size_t rows = 0;
};

/// Every rank computes the same pieces, so each knows where any other keeps what.
struct Pieces {
  Pieces(const Arena& arena, std::vector<Holding> by_parameter, std::span<const double> shares,
         std::size_t slice_bytes = 0);

  /// A rank's pieces of a parameter that is not sliced lie end to end from this one on.
  [[nodiscard]] Piece first_of(std::size_t parameter, int rank) const;
  /// These copy a piece of a split parameter between memory of its own and the whole gradient in the arena.
  void copy_gradient_out(const Arena& arena, std::size_t parameter, const Piece& piece, std::byte* to) const;
  void copy_gradient_in(const Arena& arena, std::size_t parameter, const Piece& piece, const std::byte* from) const;

  std::vector<Holding> holdings;
  std::vector<std::vector<Piece>> of_parameter;
  std::vector<std::size_t> owned_bytes;  ///< By rank.
  std::vector<std::size_t> state_bytes;
  bool is_sparse;  ///< As the arena is.
};

}  // namespace covey
