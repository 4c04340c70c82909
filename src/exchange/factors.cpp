#include "exchange/factors.h"

namespace covey {

void FactorExchange::prepare(const Contributions& from, std::size_t parameter, bool comes_again) {
  const bool was_kept = is_kept_[parameter] && !comes_again;
  is_kept_[parameter] = comes_again;
  uses_kept_ = was_kept || comes_again;
  if (uses_kept_ && !kept_) kept_ = net::Memory::make_private(context_.pieces.owned_bytes[rank_]);
  product_.reset();
  if (was_kept) return;
  product_.emplace(context_.factors.factors(parameter, from.weights),
                   context_.pieces.holdings[parameter].block(rank_).columns, context_.arena.parameter(parameter).dtype,
                   context_.fuses);
}

// A piece's product stays in the cache for the update, so the gradient as a whole is never written.
void FactorExchange::add_terms(const Contributions& from, std::size_t parameter, const Piece& piece, Scratch& scratch) {
  DenseExchange::add_terms(from, parameter, piece, scratch);
  const Matrix rows{uses_kept_ ? kept_->data() + piece.owned_offset : scratch.room(1, piece), piece.rows,
                    context_.pieces.holdings[parameter].block(rank_).columns,
                    context_.arena.parameter(parameter).dtype};
  if (product_) product_->compute(piece.first_row, rows);
  scratch.terms.push_back({rows.data, 1});
}

}  // namespace covey
