#include "exchange/gradient_inbox.h"

#include <numeric>

namespace covey {

GradientInbox::GradientInbox(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Pieces& pieces)
    : communicator_(std::move(communicator)), id_(id), pieces_(pieces), drafts_begin_{0} {
  std::partial_sum(pieces.owned_bytes.begin(), pieces.owned_bytes.end(), std::back_inserter(drafts_begin_));
  inbox_ =
      net::Memory::make_private(communicator_->size() * pieces.owned_bytes[communicator_->rank()], pieces.is_sparse);
  drafts_ = net::Memory::make_private(drafts_begin_.back(), pieces.is_sparse);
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

}  // namespace covey
