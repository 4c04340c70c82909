#include "strategy/replicas.h"

namespace covey {
namespace {

constexpr std::array kHalves = {Arena::weights, Arena::gradients};

}  // namespace

Replicas::Replicas(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Arena& arena)
    : communicator_(std::move(communicator)), id_(id), arenas_(communicator_->size()) {
  const int own = communicator_->rank();
  // Starting after the own rank, so that no rank is everyone's first.
  for (int distance = 0; distance < communicator_->size(); ++distance) {
    const int rank = (own + distance) % communicator_->size();
    (communicator_->shares_memory_with(rank) ? near_ : far_).push_back(rank);
  }
  std::ranges::sort(near_);
  net::Engine& engine = communicator_->engine();
  for (const Arena::Half half : kHalves) {
    for (const int rank : near_) {
      if (rank != own) engine.regions().offer(communicator_->job_rank(rank), id_ + half, *arena.memory(half));
    }
    for (const int rank : near_) {
      arenas_[rank][half] = rank == own
                                ? arena.memory(half)
                                : engine.regions().attach(communicator_->job_rank(rank), id_ + half, arena.bytes());
      arenas_[rank][half]->gather_into_huge_pages();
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

std::span<std::byte* const> Replicas::nearby(Arena::Half half, const Piece& piece) {
  places_.clear();
  for (const int rank : near_) {
    if (rank != communicator_->rank()) places_.push_back(of(rank, half) + piece.offset);
  }
  return places_;
}

void Replicas::send_far(Arena::Half half, const Piece& piece) const {
  if (!any_far()) return;
  const std::span bytes(of(communicator_->rank(), half) + piece.offset, piece.bytes);
  communicator_->engine().with_router([&](net::Router& router) {
    for (const int rank : far_) router.put(communicator_->job_rank(rank), id_ + half, piece.offset, bytes);
  });
}

}  // namespace covey
