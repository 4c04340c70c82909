#include "exchange/exchange.h"

namespace covey {

std::byte* Scratch::room(std::size_t index, const Piece& piece) {
  if (rooms_.size() <= index) rooms_.resize(index + 1);
  if (rooms_[index].count() < piece.bytes) rooms_[index] = Matrix::allocate(1, piece.bytes, DType::uint8);
  std::fill_n(rooms_[index].data + piece.bytes - kCacheLine, kCacheLine, std::byte{});
  return rooms_[index].data;
}

// The same pass that computes the new weights writes them to the other arenas on this host.
void Exchange::update(std::size_t parameter, const Piece& piece, const Rule& rule, const kernels::Gradient& gradient,
                      kernels::Weights weights, Scratch& scratch) {
  const bool publishes = context_.pieces.holdings[parameter].kind == Holding::Kind::sliced;
  scratch.targets.clear();
  if (publishes) context_.replicas.add_nearby(Arena::weights, piece, scratch.targets);
  weights.replicas = scratch.targets;
  kernels::update(rule, gradient, weights);
  if (publishes) context_.replicas.send_far(Arena::weights, piece);
}

}  // namespace covey
