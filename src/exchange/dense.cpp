#include "exchange/dense.h"

#include <numeric>

#include "base/text.h"

namespace covey {

const std::byte* GradientExchange::offered(int /*rank*/, std::size_t /*parameter*/, const Piece& /*piece*/) {
  fail("the workers' gradients are summed elsewhere");
}

GradientInbox::GradientInbox(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Pieces& pieces)
    : communicator_(std::move(communicator)), id_(id), pieces_(pieces), drafts_begin_{0} {
  std::partial_sum(pieces.owned_bytes.begin(), pieces.owned_bytes.end(), std::back_inserter(drafts_begin_));
  inbox_ = net::Memory::make_private(communicator_->size() * pieces.owned_bytes[communicator_->rank()]);
  drafts_ = net::Memory::make_private(drafts_begin_.back());
  communicator_->engine().with_router([&](net::Router& router) { router.open_window(id_, inbox_); });
}

GradientInbox::~GradientInbox() {
  communicator_->engine().with_router([&](net::Router& router) { router.close_window(id_); });
}

std::size_t GradientInbox::place_in_inbox(int sender, const Piece& piece) const {
  return sender * pieces_.owned_bytes[piece.owner] + piece.owned_offset;
}

std::byte* GradientInbox::draft(const Piece& piece) const {
  return drafts_->data() + drafts_begin_[piece.owner] + piece.owned_offset;
}

void GradientInbox::post(const Piece& piece, std::span<const std::byte> bytes) const {
  communicator_->engine().with_router([&](net::Router& router) {
    router.put(communicator_->job_rank(piece.owner), id_, place_in_inbox(communicator_->rank(), piece), bytes);
  });
}

const std::byte* GradientInbox::received(int sender, const Piece& piece) const {
  return inbox_->data() + place_in_inbox(sender, piece);
}

void copy_piece_out(const Arena& arena, const Pieces& pieces, std::size_t parameter, const Piece& piece,
                    std::byte* to) {
  const Holding& holding = pieces.holdings[parameter];
  holding.whole(arena.gradient(parameter), arena.parameter(parameter).dtype).copy_out(holding.block(piece), to);
}

// Where every worker owns a piece, each overwrites its own gradient with the combined one, so none can be read in
// place.
bool DenseExchange::read_in_place(int other, std::size_t parameter) const {
  const bool sliced = pieces_.holdings[parameter].kind == Holding::Kind::sliced;
  return other == rank_ || (sliced && mail_.communicator()->shares_memory_with(other));
}

void DenseExchange::offer(std::size_t parameter) {
  const bool split = pieces_.holdings[parameter].is_split();
  for (const Piece& piece : pieces_.of_parameter[parameter]) {
    if (split) copy_piece_out(arena_, pieces_, parameter, piece, mail_.draft(piece));
    if (read_in_place(piece.owner, parameter)) continue;
    mail_.post(piece, {split ? mail_.draft(piece) : arena_.data(Arena::gradients) + piece.offset, piece.bytes});
  }
}

const std::byte* DenseExchange::offered(int rank, std::size_t parameter, const Piece& piece) {
  if (!read_in_place(rank, parameter)) return mail_.received(rank, piece);
  return pieces_.holdings[parameter].is_split() ? mail_.draft(piece)
                                                : replicas_.of(rank, Arena::gradients) + piece.offset;
}

}  // namespace covey
