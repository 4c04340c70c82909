#include "exchange/compression.h"

#include "base/text.h"

namespace covey {

// Each pair is defined in the file of its name.
CostOfCompression cost_of_quantized, cost_of_powersgd;
MakeExchange make_quantized, make_powersgd;

namespace {

// One row for each value of `Compression`, in its order.
constexpr std::array<CompressionKind, 4> kKinds = {{
    {.name = "none", .works_between_gpus = true, .works_with_servers = true},
    {.name = "bfloat16",
     .cost = cost_of_quantized,
     .make = make_quantized,
     .works_between_gpus = true,
     .works_with_servers = true,
     .encodes_updates = true},
    {.name = "int8",
     .cost = cost_of_quantized,
     .make = make_quantized,
     .works_between_gpus = true,
     .works_with_servers = true,
     .encodes_updates = true},
    {.name = "powersgd",
     .cost = cost_of_powersgd,
     .make = make_powersgd,
     .takes_float64 = true,
     .only_adds = true,
     .has_rank = true},
}};

}  // namespace

const CompressionKind& kind_of(Compression compression) { return kKinds.at(static_cast<std::size_t>(compression)); }

Compression parse_compression(std::string_view name) {
  std::array<std::string_view, kKinds.size()> names;
  std::ranges::transform(kKinds, names.begin(), &CompressionKind::name);
  return parse_choice<Compression>("compression", name, names);
}

std::optional<plan::Compressed> cost_of_compression(const Tensor& parameter, const TrainingOptions& options) {
  const CompressionKind& kind = kind_of(options.compression);
  const bool takes_type =
      parameter.dtype == DType::float32 || (parameter.dtype == DType::float64 && kind.takes_float64);
  return kind.cost != nullptr && takes_type ? kind.cost(parameter, options) : std::nullopt;
}

}  // namespace covey
