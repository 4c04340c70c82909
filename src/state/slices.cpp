#include "state/slices.h"

#include <algorithm>
#include <numeric>

#include "base/elements.h"
#include "kernels/product.h"
#include "kernels/update.h"
#include "plan/shares.h"

namespace covey {
namespace {

// Whole rows and whole cache lines, and about as much as a slice.
std::size_t run_bytes(std::size_t row_bytes) {
  const std::size_t unit = std::lcm(std::max<std::size_t>(1, row_bytes) * kernels::kProductRows, kCacheLine);
  return std::max(unit, kMaxSliceBytes / unit * unit);
}

}  // namespace

SliceMap deal_slices(std::size_t bytes, std::span<const double> shares, std::size_t slice_bytes) {
  constexpr std::size_t kSlicesPerWorker = 16;
  const std::size_t even = round_up(bytes / (kSlicesPerWorker * shares.size()), kCacheLine);
  SliceMap map{.slice_bytes = slice_bytes > 0 ? slice_bytes : std::clamp(even, kCacheLine, kMaxSliceBytes)};
  // The next slice goes to whoever is furthest behind its share.
  std::vector<double> due(shares.size());
  for (std::size_t offset = 0; offset < bytes; offset += map.slice_bytes) {
    std::ranges::transform(due, shares, due.begin(), std::plus<>());
    const auto neediest = std::ranges::max_element(due);
    *neediest -= 1;
    map.owners.push_back(static_cast<int>(neediest - due.begin()));
  }
  return map;
}

Pieces::Pieces(const Arena& arena, std::vector<Holding> by_parameter, std::span<const double> shares,
               std::size_t slice_bytes)
    : holdings(std::move(by_parameter)),
      of_parameter(arena.size()),
      owned_bytes(shares.size()),
      state_bytes(shares.size()),
      is_sparse(arena.is_sparse()) {
  const SliceMap map = deal_slices(arena.bytes(), shares, slice_bytes);
  for (std::size_t index = 0; index < arena.size(); ++index) {
    const DType dtype = arena.parameter(index).dtype;
    const Holding& holding = holdings[index];
    const std::size_t begin = arena.offsets()[index];
    const auto add = [&](int owner, std::size_t offset, std::size_t bytes) {
      of_parameter[index].push_back({owner, offset, bytes, owned_bytes[owner], state_bytes[owner]});
      owned_bytes[owner] += bytes;
      state_bytes[owner] += bytes / size_of(dtype) * size_of(kernels::state_dtype(dtype));
      return bytes;
    };
    if (holding.kind == Holding::Kind::sliced && holding.factors == Holding::Factors::none) {
      for (std::size_t offset = begin, end = arena.offsets()[index + 1]; offset < end;) {
        const std::size_t slice = offset / map.slice_bytes;
        offset += add(map.owners[slice], offset, std::min(end, (slice + 1) * map.slice_bytes) - offset);
      }
      continue;
    }
    for (int rank = 0; rank < std::ssize(shares); ++rank) {
      const Block block = holding.block(rank);
      const std::size_t bytes = round_up(block.count() * size_of(dtype), kCacheLine);
      const std::size_t run = run_bytes(block.columns * size_of(dtype));
      std::pair<std::int64_t, std::int64_t> runs(0, ceil_div(bytes, run));
      if (holding.kind == Holding::Kind::sliced) runs = share_range(shares, rank, runs.second);
      for (auto at = runs.first; at < runs.second; ++at) {
        add(rank, begin + at * run, std::min(run, bytes - at * run));
        Piece& piece = of_parameter[index].back();
        const std::size_t rows = run / (block.columns * size_of(dtype));
        piece.first_row = at * rows;
        piece.rows = std::min(rows, block.rows - piece.first_row);
      }
    }
  }
}

void Pieces::copy_gradient_out(const Arena& arena, std::size_t parameter, const Piece& piece, std::byte* to) const {
  const Holding& holding = holdings[parameter];
  holding.whole(arena.gradient(parameter), arena.parameter(parameter).dtype)
      .copy_out(holding.block(piece.owner, piece.first_row, piece.rows), to);
}

void Pieces::copy_gradient_in(const Arena& arena, std::size_t parameter, const Piece& piece,
                              const std::byte* from) const {
  const Holding& holding = holdings[parameter];
  holding.whole(arena.gradient(parameter), arena.parameter(parameter).dtype)
      .copy_in(holding.block(piece.owner, piece.first_row, piece.rows), from);
}

Piece Pieces::first_of(std::size_t parameter, int rank) const {
  const auto found = std::ranges::find(of_parameter[parameter], rank, &Piece::owner);
  return found == of_parameter[parameter].end() ? Piece{.owner = rank} : *found;
}

}  // namespace covey
