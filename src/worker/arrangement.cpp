#include "worker/arrangement.h"

#include "base/bytes.h"

namespace covey {

Arrangement::Arrangement(const std::shared_ptr<Communicator>& communicator, std::uint64_t id, const plan::Model& model,
                         plan::Plan chosen, const Arena& arena, const Replicas& replicas, Compression compression)
    : plan(std::move(chosen)),
      pieces(arena, plan.holdings(model, communicator->rank()), plan.shares),
      mail(communicator, mix(id, 0), pieces),
      dense(arena, pieces, replicas, mail),
      exchanges(arena.size(), &dense),
      factors(communicator, mix(id, 1), arena, pieces),
      state(communicator, mix(id, 2), arena, pieces),
      shards(communicator, mix(id, 3), arena, pieces) {
  if (compression == Compression::none || communicator->size() == 1) return;
  compressed = std::make_unique<CompressedExchange>(compression, mix(id, 4), arena, pieces, mail);
  for (std::size_t parameter = 0; parameter < arena.size(); ++parameter) {
    const bool plain = plan.placements[parameter].choice == plan::Choice::gradient;
    if (plain && model[parameter].dtype == DType::float32) exchanges[parameter] = compressed.get();
  }
}

}  // namespace covey
