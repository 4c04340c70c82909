#include "strategy/gradient_exchange.h"

namespace covey {

DenseExchange::DenseExchange(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Pieces& pieces,
                             const Replicas& replicas)
    : communicator_(std::move(communicator)), id_(id), pieces_(pieces), replicas_(replicas) {
  if (!replicas.any_far()) return;
  inbox_ = net::Memory::make_private(communicator_->size() * pieces.owned_bytes[communicator_->rank()]);
  communicator_->engine().with_router([&](net::Router& router) { router.open_window(id_, inbox_); });
}

DenseExchange::~DenseExchange() {
  communicator_->engine().with_router([&](net::Router& router) { router.close_window(id_); });
}

std::size_t DenseExchange::place_in_inbox(int sender, const Piece& piece) const {
  return sender * pieces_.owned_bytes[piece.owner] + piece.owned_offset;
}

void DenseExchange::offer(std::size_t parameter) {
  if (!replicas_.any_far()) return;
  const int own = communicator_->rank();
  communicator_->engine().with_router([&](net::Router& router) {
    for (const Piece& piece : pieces_.of_parameter[parameter]) {
      if (communicator_->shares_memory_with(piece.owner)) continue;
      router.put(communicator_->job_rank(piece.owner), id_, place_in_inbox(own, piece),
                 {replicas_.of(own, Arena::gradients) + piece.offset, piece.bytes});
    }
  });
}

const std::byte* DenseExchange::offered(int rank, const Piece& piece) const {
  const std::byte* attached = replicas_.of(rank, Arena::gradients);
  return attached != nullptr ? attached + piece.offset : inbox_->data() + place_in_inbox(rank, piece);
}

}  // namespace covey
