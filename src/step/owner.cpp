#include "step/owner.h"

#include <numeric>

#include "base/parallel.h"

namespace covey {

// Calls `body(piece, its place among those owned, its combined gradient, scratch)` on the worker's threads.
template <class Body>
void Owner::for_each_owned(const Contributions& from, std::size_t parameter, bool comes_again, Body body) {
  const Arrangement& now = worker_.now();
  const Tensor& tensor = worker_.arena.parameter(parameter);
  Exchange& exchange = now.exchanges.of(parameter);
  owned_.clear();
  for (const Piece& piece : now.pieces.of_parameter[parameter]) {
    if (piece.owner == rank_) owned_.push_back(&piece);
  }
  if (!from.reduced) exchange.prepare(from, parameter, comes_again);
  in_parallel(
      threads_for(tensor.bytes(), scratches_.size()), owned_.size(), [&](std::size_t thread, std::size_t index) {
        const Piece& piece = *owned_[index];
        Scratch& scratch = scratches_[thread];
        scratch.terms.clear();
        if (!from.reduced) {
          exchange.add_terms(from, parameter, piece, scratch);
        } else if (now.holding(parameter).is_split()) {
          std::byte* const room = scratch.room(0, piece);
          now.pieces.copy_gradient_out(worker_.arena, parameter, piece, room);
          scratch.terms.push_back({room, 1});
        } else {
          scratch.terms.push_back({worker_.arena.data(Arena::gradients) + piece.offset, 1});
        }
        body(piece, index,
             kernels::Gradient{tensor.dtype, piece.bytes / size_of(tensor.dtype), from.op(), scratch.terms}, scratch);
      });
}

double Owner::squared_norm(const Contributions& from, std::size_t parameter) {
  const Holding& holding = worker_.now().holding(parameter);
  std::vector<double> parts(worker_.now().pieces.of_parameter[parameter].size());
  for_each_owned(from, parameter, true,
                 [&](const Piece&, std::size_t index, const kernels::Gradient& gradient, Scratch&) {
                   parts[index] = kernels::squared_norm(gradient);
                 });
  std::size_t copies = from.forms.size() / std::max<std::size_t>(1, holding.line.size());
  if (holding.kind == Holding::Kind::sliced) copies = 1;
  if (holding.is_staged()) copies = worker_.now().plan.pipelines.size();
  return std::accumulate(parts.begin(), parts.end(), 0.0) / static_cast<double>(copies);
}

void Owner::publish_gradient(const Contributions& from, std::size_t parameter) {
  const Holding& holding = worker_.now().holding(parameter);
  const Arena& arena = worker_.arena;
  const bool sliced = holding.kind == Holding::Kind::sliced;
  const auto publish = [&](const Piece& piece, std::size_t, const kernels::Gradient& gradient, Scratch& scratch) {
    scratch.targets.assign(1,
                           holding.is_split() ? scratch.room(0, piece) : arena.data(Arena::gradients) + piece.offset);
    if (sliced) worker_.replicas.add_nearby(Arena::gradients, piece, scratch.targets);
    kernels::combine(gradient, scratch.targets);
    if (sliced) worker_.replicas.send_far(Arena::gradients, piece);
    if (holding.is_split()) worker_.now().pieces.copy_gradient_in(arena, parameter, piece, scratch.targets[0]);
  };
  for_each_owned(from, parameter, false, publish);
  if (holding.is_split()) share_blocks(parameter);
  if (!holding.is_staged()) return;
  const plan::Plan& plan = worker_.now().plan;
  worker_.group.broadcast(std::span(arena.gradient(parameter), arena.parameter(parameter).bytes()),
                          plan.pipelines[0][plan.placements[parameter].stage]);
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
  const bool is_split = now.holding(parameter).is_split();
  const std::int64_t step = now.state.count_update(parameter);
  now.shards.settle(parameter);
  now.shards.forget_gathered(parameter);
  now.staged.outdate(parameter);
  const auto update = [&](const Piece& piece, std::size_t, kernels::Gradient gradient, Scratch& scratch) {
    std::byte* const weights = is_split ? now.shards.of(piece) : worker_.arena.data(Arena::weights) + piece.offset;
    gradient.scale = scale;
    now.exchanges.of(parameter).update(parameter, piece, rule, gradient,
                                       {.own = weights, .state = now.state.of(piece), .step = step}, scratch);
  };
  for_each_owned(from, parameter, false, update);
}

}  // namespace covey
