#pragma once

#include <optional>
#include <span>
#include <vector>

#include "state/arena.h"

namespace covey {

struct Holders {
  int owner = 0;
  std::optional<int> second;  ///< Keeps a copy of the owner's state, where the owner's loss must be survived.
};

/// Who holds each slice of `slice_bytes`; the last slice may be short.
struct SliceMap {
  std::size_t slice_bytes = 0;
  std::vector<Holders> slices;
};

/// Deals slices in stripes, so that every link has work throughout a backward pass, and in proportion to `shares`.
SliceMap deal_slices(std::size_t bytes, std::span<const double> shares);

/// Where a slice and a parameter overlap. Offsets and lengths are in bytes and are whole cache lines.
struct Piece {
  int owner = 0;
  std::size_t offset = 0;  ///< In the arena.
  std::size_t bytes = 0;
  std::size_t owned_offset = 0;  ///< Among its owner's pieces, laid end to end.
  std::size_t state_offset = 0;  ///< The same, for one slot of optimizer state.
};

/// Every rank computes the same pieces, so each knows where any other keeps what.
struct Pieces {
  Pieces(const Arena& arena, const SliceMap& map, int workers);

  std::vector<std::vector<Piece>> of_parameter;
  std::vector<std::size_t> owned_bytes;  ///< By rank.
  std::vector<std::size_t> state_bytes;
};

}  // namespace covey
