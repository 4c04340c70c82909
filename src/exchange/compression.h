#pragma once

#include "exchange/exchange.h"
#include "plan/plan.h"

namespace covey {

/// Returns the cost of compressing a parameter of a supported type, or nothing if the parameter travels whole.
using CostOfCompression = std::optional<plan::Compressed>(const Tensor& parameter, const TrainingOptions& options);
using MakeExchange = std::unique_ptr<Exchange>(ExchangeContext context);

/// All that the rest of Covey knows about a kind of compression. Every kind takes float32, and works under `--min`.
struct CompressionKind {
  std::string_view name;
  CostOfCompression* cost = nullptr;
  MakeExchange* make = nullptr;
  bool takes_float64 = false;
  bool works_between_gpus = false;  ///< Otherwise a model on a GPU is staged through the hosts' memory.
  bool works_with_servers = false;  ///< Servers can decode it, as `local-sgd` needs.
  bool encodes_updates = false;     ///< The return trip is compressed only if owners run the update.
  bool only_adds = false;           ///< It cannot take a minimum or a maximum.
  bool has_rank = false;
};

const CompressionKind& kind_of(Compression compression);

/// Returns nothing if the parameter travels uncompressed.
std::optional<plan::Compressed> cost_of_compression(const Tensor& parameter, const TrainingOptions& options);

}  // namespace covey
