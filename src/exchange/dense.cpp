#include "exchange/dense.h"

namespace covey {

// Where every worker owns a piece, each overwrites its own gradient with the combined one, so none can be read in
// place.
bool DenseExchange::reads_in_place(int other, std::size_t parameter) const {
  const bool sliced = context_.pieces.holdings[parameter].kind == Holding::Kind::sliced;
  return other == rank_ || (sliced && context_.group.communicator()->shares_memory_with(other));
}

void DenseExchange::send(std::size_t parameter) {
  const GradientInbox& inbox = context_.inbox;
  const bool split = context_.pieces.holdings[parameter].is_split();
  for (const Piece& piece : context_.pieces.of_parameter[parameter]) {
    if (split) context_.pieces.copy_gradient_out(context_.arena, parameter, piece, inbox.draft(piece));
    if (reads_in_place(piece.owner, parameter)) continue;
    inbox.post(piece, {split ? inbox.draft(piece) : context_.arena.data(Arena::gradients) + piece.offset, piece.bytes});
  }
}

const std::byte* DenseExchange::sent_by(int rank, std::size_t parameter, const Piece& piece) const {
  if (!reads_in_place(rank, parameter)) return context_.inbox.received(rank, piece);
  return context_.pieces.holdings[parameter].is_split() ? context_.inbox.draft(piece)
                                                        : context_.replicas.of(rank, Arena::gradients) + piece.offset;
}

void DenseExchange::add_terms(const Contributions& from, std::size_t parameter, const Piece& piece, Scratch& scratch) {
  for (int rank = 0; rank < std::ssize(from.weights); ++rank) {
    if (from.has_in_arena(rank, parameter))
      scratch.terms.push_back({sent_by(rank, parameter, piece), from.weights[rank]});
  }
}

}  // namespace covey
