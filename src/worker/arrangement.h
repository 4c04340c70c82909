#pragma once

#include "exchange/factor_buffer.h"
#include "exchange/quantized.h"
#include "plan/plan.h"
#include "state/owned_state.h"
#include "state/shards.h"

namespace covey {

/// All of a worker's memory and windows that follow from a plan. A new plan gets a new one.
struct Arrangement {
  /// Nothing may be sent to it until every worker has made its own.
  Arrangement(const std::shared_ptr<Communicator>& communicator, std::uint64_t id, const plan::Model& model,
              plan::Plan chosen, const Arena& arena, const Replicas& replicas, Compression compression);

  [[nodiscard]] const Holding& holding(std::size_t parameter) const { return pieces.holdings.at(parameter); }
  [[nodiscard]] bool is_compressed(std::size_t parameter) const {
    return compressed && exchanges[parameter] == compressed.get();
  }

  plan::Plan plan;
  Pieces pieces;
  GradientInbox mail;
  DenseExchange dense;
  std::unique_ptr<CompressedExchange> compressed;
  std::vector<GradientExchange*> exchanges;  ///< By parameter.
  FactorBuffer factors;
  OwnedState state;
  Shards shards;
};

}  // namespace covey
