#include "exchange/replicas.h"

namespace covey {
namespace {

constexpr std::array kHalves = {Arena::weights, Arena::gradients};

}  // namespace

Replicas::Replicas(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Arena& arena)
    : communicator_(std::move(communicator)), id_(id), arenas_(communicator_->size()) {
  const int own = communicator_->rank();
  // Each rank starts after itself, so that not all send to the same rank first.
  for (int distance = 0; distance < communicator_->size(); ++distance) {
    const int rank = (own + distance) % communicator_->size();
    (communicator_->shares_memory_with(rank) ? near_ : far_).push_back(rank);
  }
  std::ranges::sort(near_);
  net::ProgressEngine& engine = communicator_->engine();
  for (const Arena::Half half : kHalves) {
    for (const int rank : near_) {
      if (rank != own) engine.regions().offer(communicator_->job_rank(rank), id_ + half, *arena.memory(half));
    }
    for (const int rank : near_) {
      arenas_[rank][half] = rank == own
                                ? arena.memory(half)
                                : engine.regions().attach(communicator_->job_rank(rank), id_ + half, arena.bytes());
    }
    if (any_far()) engine.with_router([&](net::Router& router) { router.open_window(id_ + half, arena.memory(half)); });
  }
}

Replicas::~Replicas() {
  communicator_->engine().with_router([&](net::Router& router) {
    for (const Arena::Half half : kHalves) router.close_window(id_ + half);
  });
}

std::byte* Replicas::of(int rank, Arena::Half half) const {
  return arenas_[rank][half] ? arenas_[rank][half]->data() : nullptr;
}

void Replicas::add_nearby(Arena::Half half, const Piece& piece, std::vector<std::byte*>& places) const {
  for (const int rank : near_) {
    if (rank != communicator_->rank()) places.push_back(of(rank, half) + piece.offset);
  }
}

void Replicas::use_huge_pages(std::size_t offset, std::size_t bytes) const {
  for (const int rank : near_) {
    for (const Arena::Half half : kHalves) arenas_[rank][half]->gather_into_huge_pages(offset, bytes);
  }
}

void Replicas::send_far(Arena::Half half, const Piece& piece) const {
  if (!any_far()) return;
  const std::span bytes(of(communicator_->rank(), half) + piece.offset, piece.bytes);
  communicator_->engine().with_router([&](net::Router& router) {
    for (const int rank : far_) router.put(communicator_->job_rank(rank), id_ + half, piece.offset, bytes);
  });
}

}  // namespace covey
