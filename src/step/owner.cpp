#include "step/owner.h"

#include <numeric>

#include "base/parallel.h"
#include "kernels/reduce.h"

namespace covey {

std::byte* Owner::Bench::room(std::size_t index, const Piece& piece) {
  if (rooms[index].count() < piece.bytes) rooms[index] = Matrix::allocate(1, piece.bytes, DType::uint8);
  std::fill_n(rooms[index].data + piece.bytes - kCacheLine, kCacheLine, std::byte{});  // The gap after the last row.
  return rooms[index].data;
}

bool Owner::is_used(const Contributions& from, std::size_t parameter) {
  // A worker that is only standing in still holds gradients that the others have since dropped.
  const auto has_it = [&](const auto& forms) { return forms[parameter] != kNoGradient; };
  if (from.reduced) return std::ranges::all_of(from.forms, has_it);
  for (std::size_t rank = 0; rank < from.weights.size(); ++rank) {
    if (from.counts(rank, parameter, kFactorsAlone)) return true;
  }
  return false;
}

template <class Body>
void Owner::for_each_owned(const Contributions& from, std::size_t parameter, Body body) {
  Arrangement& now = worker_.now();
  const Holding& holding = now.holding(parameter);
  const DType dtype = worker_.arena.parameter(parameter).dtype;
  const std::size_t columns = holding.block(rank_).columns;
  owned_.clear();
  for (const Piece& piece : now.pieces.of_parameter[parameter]) {
    if (piece.owner == rank_) owned_.push_back(&piece);
  }
  const bool has_factors = holding.factors != Holding::Factors::none && !from.reduced;
  const bool kept = has_factors && (keeping_ || (!is_kept_.empty() && is_kept_[parameter]));
  std::optional<kernels::Product> product;
  if (has_factors && (keeping_ || !kept))
    product.emplace(now.factors.factors(parameter, from.weights), columns, dtype, worker_.fuses);

  // A piece's product stays in the cache for the update, so the gradient as a whole is never written.
  in_parallel(product ? benches_.size() : 1, owned_.size(), [&](std::size_t thread, std::size_t index) {
    const Piece& piece = *owned_[index];
    Bench& bench = benches_[thread];
    bench.terms.clear();
    for (int rank = 0; !from.reduced && rank < std::ssize(from.weights); ++rank) {
      if (!from.counts(rank, parameter, kInArena)) continue;
      bench.terms.push_back({now.exchanges[parameter]->offered(rank, parameter, piece), from.weights[rank]});
    }
    if (has_factors || (from.reduced && holding.is_split())) {
      std::byte* const room = kept ? kept_->data() + piece.owned_offset : bench.room(0, piece);
      if (product) product->compute(piece.first_row, {room, piece.rows, columns, dtype});
      if (from.reduced) copy_piece_out(worker_.arena, now.pieces, parameter, piece, room);
      bench.terms.push_back({room, 1});
    } else if (from.reduced) {
      bench.terms.push_back({worker_.arena.data(Arena::gradients) + piece.offset, 1});
    }
    body(bench, index,
         kernels::Gradient{
             .dtype = dtype, .count = piece.bytes / size_of(dtype), .op = from.op(), .terms = bench.terms});
  });
}

double Owner::squared_norm(const Contributions& from, std::size_t parameter) {
  const Arrangement& now = worker_.now();
  const Holding& holding = now.holding(parameter);
  keeping_ = holding.factors != Holding::Factors::none && !from.reduced;
  if (keeping_ && !kept_) kept_ = net::Memory::make_private(now.pieces.owned_bytes[rank_]);
  is_kept_.resize(worker_.arena.size());
  std::vector<double> parts(now.pieces.of_parameter[parameter].size());
  for_each_owned(from, parameter, [&](Bench&, std::size_t index, const kernels::Gradient& gradient) {
    parts[index] = kernels::squared_norm(gradient);
  });
  is_kept_[parameter] = std::exchange(keeping_, false);
  const auto workers = static_cast<double>(from.forms.size());
  const double copies = holding.kind == Holding::Kind::sliced
                            ? 1
                            : workers / static_cast<double>(std::max<std::size_t>(1, holding.line.size()));
  return std::accumulate(parts.begin(), parts.end(), 0.0) / copies;
}

void Owner::publish_gradient(const Contributions& from, std::size_t parameter) {
  const Holding& holding = worker_.now().holding(parameter);
  const Arena& arena = worker_.arena;
  for_each_owned(from, parameter, [&](Bench& bench, std::size_t index, const kernels::Gradient& gradient) {
    const Piece& piece = *owned_[index];
    const bool sliced = holding.kind == Holding::Kind::sliced;
    bench.targets.assign(1, holding.is_split() ? bench.room(1, piece) : arena.data(Arena::gradients) + piece.offset);
    if (sliced) worker_.replicas.add_nearby(Arena::gradients, piece, bench.targets);
    kernels::combine(gradient, bench.targets);
    if (sliced) worker_.replicas.send_far(Arena::gradients, piece);
    if (holding.is_split())
      holding.whole(arena.gradient(parameter), gradient.dtype).copy_in(holding.block(piece), bench.targets[0]);
  });
  if (holding.is_split()) share_blocks(parameter);
}

void Owner::share_blocks(std::size_t parameter) const {
  const Holding& holding = worker_.now().holding(parameter);
  const Matrix whole = holding.whole(worker_.arena.gradient(parameter), worker_.arena.parameter(parameter).dtype);
  for (int rank = 0; rank < worker_.group.size(); ++rank) {
    const Block& block = holding.blocks[rank];
    if (std::ranges::find(holding.blocks, block) - holding.blocks.begin() < rank) continue;
    const Matrix alone = Matrix::allocate(block.rows, block.columns, whole.dtype);
    if (rank == rank_) whole.copy_out(block, alone.data);
    worker_.group.broadcast(alone.span(), rank);
    whole.copy_in(block, alone.data);
  }
}

void Owner::update(const Contributions& from, std::size_t parameter, const Rule& rule, double scale) {
  Arrangement& now = worker_.now();
  const Holding& holding = now.holding(parameter);
  const bool lossy = now.is_compressed(parameter);
  const bool publishes = holding.kind == Holding::Kind::sliced && !lossy;
  const std::int64_t step = now.state.count_update(parameter);
  now.shards.settle(parameter);
  now.shards.forget_gathered(parameter);
  for_each_owned(from, parameter, [&](Bench& bench, std::size_t index, kernels::Gradient gradient) {
    const Piece& piece = *owned_[index];
    std::byte* const weights =
        holding.is_split() ? now.shards.of(piece) : worker_.arena.data(Arena::weights) + piece.offset;
    if (lossy) std::copy_n(weights, piece.bytes, bench.room(1, piece));
    bench.targets.clear();
    if (publishes) worker_.replicas.add_nearby(Arena::weights, piece, bench.targets);
    gradient.scale = scale;
    kernels::update(rule, gradient,
                    {.own = weights, .replicas = bench.targets, .state = now.state.of(piece), .step = step});
    if (publishes) worker_.replicas.send_far(Arena::weights, piece);
    if (lossy) now.compressed->publish(piece, bench.rooms[1].data);
  });
  if (!is_kept_.empty()) is_kept_[parameter] = false;
}

}  // namespace covey
