#include "worker/worker.h"

#include <unistd.h>

#include <cmath>

#include "base/bytes.h"
#include "config/settings.h"
#include "gpu/gpu_arena.h"
#include "plan/layout.h"
#include "tuning/survey.h"

namespace covey {
namespace {

using Kind = plan::Weight::Kind;

plan::Model as_matrices(const ModelDescription& description) {
  plan::Model model;
  for (const Tensor& tensor : description.parameters) {
    model.push_back({.name = tensor.name,
                     .dtype = tensor.dtype,
                     .rows = tensor.count(),
                     .is_meta = tensor.data == nullptr && tensor.count() > 0});
  }
  std::vector<int> layers_with(model.size());
  for (const LayerDescription& layer : description.layers) {
    const Tensor& tensor = description.parameters.at(layer.weight);
    plan::Weight& weight = model[layer.weight];
    weight.tied = ++layers_with[layer.weight] > 1;
    if (layer.bias) model.at(*layer.bias).tied = ++layers_with[*layer.bias] > 1;
    const bool is_plain =
        !is_half(tensor.dtype) && tensor.strides.empty() && tensor.shape.size() == 2 && tensor.count() > 0;
    // Of several layers with one weight, an embedding stands for it, or else the first.
    if (!is_plain || weight.kind == Kind::embedding || (weight.kind == Kind::linear && !layer.is_embedding)) continue;
    const bool has_own_bias = layer.bias && !model[*layer.bias].tied && model[*layer.bias].dtype == tensor.dtype;
    weight.layer = layer.name;
    weight.kind = layer.is_embedding ? Kind::embedding : Kind::linear;
    weight.rows = tensor.shape[0];
    weight.columns = tensor.shape[1];
    weight.bias = has_own_bias ? layer.bias : std::nullopt;
    weight.padding = layer.padding;
  }
  return model;
}

// Each value depends on the seed and its own place alone, and on no library's rounding. A linear layer's are uniform
// within `bound`. An embedding's are the sum of twelve uniform ones, which is close to normal.
void draw(const plan::Weight& weight, double bound, std::uint64_t seed, const Block& block, const Matrix& into) {
  const auto uniform = [](std::uint64_t bits) {
    return (static_cast<double>(bits % (1U << 21U)) + 0.5) / (1U << 21U) - 0.5;
  };
  const auto value = [&](std::size_t row, std::size_t column) {
    const std::uint64_t place = mix(seed, row * weight.columns + column);
    if (weight.kind != Kind::embedding) return 2 * bound * uniform(place);
    double sum = 0;
    for (std::uint64_t round = 0; round < 4 && std::cmp_not_equal(row, weight.padding); ++round) {
      const std::uint64_t bits = mix(place, round);
      sum += uniform(bits) + uniform(bits >> 21U) + uniform(bits >> 42U);
    }
    return sum;
  };
  const auto fill = [&](auto values) {
    for (std::size_t row = 0; row < block.rows; ++row) {
      for (std::size_t column = 0; column < block.columns; ++column) {
        values[row * block.columns + column] = value(block.first_row + row, block.first_column + column);
      }
    }
  };
  into.dtype == DType::float64 ? fill(into.as<double>()) : fill(into.as<float>());
}

std::vector<double> bounds_of_meta(const plan::Model& model) {
  std::vector<double> bounds(model.size());
  for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
    if (model[parameter].kind == Kind::other) continue;
    bounds[parameter] = 1 / std::sqrt(static_cast<double>(model[parameter].columns));
    if (const auto bias = model[parameter].bias) bounds[*bias] = bounds[parameter];
  }
  for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
    if (model[parameter].is_meta && bounds[parameter] == 0) {
      fail(model[parameter].name,
           " has no values; Covey makes those of plain linear and embedding layers in float32 or float64 only");
    }
  }
  return bounds;
}

}  // namespace

Worker::Worker(const Group& workers, const ModelDescription& description, const TrainingOptions& options)
    : group(workers),
      communicator(workers.communicator()),
      number(communicator->next_optimizer()),
      threads(std::max<std::size_t>(1, description.threads)),
      gpu(description.gpu),
      is_resident(gpu && gpu->is_resident()),
      model(as_matrices(description)),
      arena(description.parameters, description.shared_weights, description.shared_gradients),
      replicas(communicator, mix(mix(communicator->context(), number), 0), arena),
      observer(communicator->engine(), arena.size()),
      pid_(getpid()),
      compression_(is_resident ? Compression::none : options.compression) {
  plan::Plan first = plan::lay_out(model, options, group.size());
  // Reducers return the sum to every worker, and each updates the whole.
  if (preset_of(options) == Preset::reduction_server && group.size() > 1)
    std::ranges::fill(first.placements, plan::Placement{plan::Choice::mirrored});
  // Hogwild is bound by memory. From factors, a wide layer's gradient goes into the update without ever being written.
  for (std::size_t parameter = 0; preset_of(options) == Preset::hogwild && parameter < model.size(); ++parameter) {
    if (model[parameter].kind == Kind::linear && !model[parameter].tied && model[parameter].bytes() >= kMiB)
      first.place(model, parameter, {plan::Choice::factors});
  }
  if (first.splits_any() && options.shares.empty()) {
    double bytes = 0;
    for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
      const plan::Placement& placement = first.placements[parameter];
      if (plan::splits(placement.choice))
        bytes += model[parameter].bytes() * group.size() / first.mesh.size(placement.axis);
    }
    first.shares = survey::shares_for_split_layers(group, threads, bytes);
  }
  arrangement_ = arrange(std::move(first));
  if (!is_resident)
    for_whole_stretches([&](std::size_t offset, std::size_t bytes) { replicas.use_huge_pages(offset, bytes); });
  fuses = survey::all_round_alike(group);  // Also the point after which every worker's windows are open.
  if (!description.has_same_weights) start_from_rank_zero(description.seed);
}

std::unique_ptr<Arrangement> Worker::arrange(plan::Plan plan) {
  const std::uint64_t id = mix(mix(communicator->context(), number), ++arrangements_);
  return std::make_unique<Arrangement>(communicator, id, model, std::move(plan), arena, replicas, compression_);
}

void Worker::start_from_rank_zero(std::uint64_t seed) {
  const std::vector<double> bounds = bounds_of_meta(model);
  group.broadcast(std::span(&seed, 1));
  Shards& shards = now().shards;
  for (std::size_t parameter = 0; parameter < arena.size(); ++parameter) {
    const Holding& holding = now().holding(parameter);
    const Tensor& tensor = arena.parameter(parameter);
    if (model[parameter].is_meta) {
      draw(model[parameter], bounds[parameter], mix(seed, parameter), holding.block(group.rank()),
           holding.is_split() ? shards.of(parameter) : holding.whole(tensor.data, tensor.dtype));
    } else if (holding.is_split()) {
      group.broadcast(tensor.span());
      shards.keep(parameter, tensor.data);
      shards.forget_gathered(parameter);
      arena.memory(Arena::weights)->release(arena.offsets()[parameter], tensor.bytes());
    }
  }
  for_whole_stretches([&](std::size_t offset, std::size_t bytes) {
    group.broadcast(std::span(arena.data(Arena::weights) + offset, bytes));
  });
  communicator->engine().regions().synchronise();
  group.barrier();
}

void Worker::rearrange(plan::Plan plan, std::span<const Rule> rules) {
  arrivals.wait_for_all();
  auto next = arrange(std::move(plan));
  for (std::size_t parameter = 0; parameter < arena.size(); ++parameter) {
    next->state.set_updates(parameter, now().state.updates(parameter));
    const auto names = state_names(rules[parameter]);
    for (std::size_t slot = 0; slot < kStateSlots && next->state.updates(parameter) > 0; ++slot) {
      if (!names[slot].empty()) next->state.take_over(now().state, parameter, slot);
    }
    if (next->holding(parameter).is_split()) next->shards.keep(parameter, arena.parameter(parameter).data);
  }
  group.barrier();
  arrangement_ = std::move(next);
}

void Worker::refuse_forked_child() const {
  if (getpid() != pid_) {
    fail(
        "this process was forked after distribute(), and shares that model's weights and gradients with its parent; "
        "call distribute() after the fork");
  }
}

void Worker::fence(const Buffer& input, const Buffer& output) const {
  refuse_forked_child();
  communicator->run(communicator->fence(number, input, output));
}

void Worker::for_whole_stretches(const std::function<void(std::size_t, std::size_t)>& body) const {
  for (std::size_t first = 0, end = 0; first < arena.size(); first = ++end) {
    while (end < arena.size() && !now().holding(end).is_split()) ++end;
    if (end > first) body(arena.offsets()[first], arena.offsets()[end] - arena.offsets()[first]);
  }
}

}  // namespace covey
