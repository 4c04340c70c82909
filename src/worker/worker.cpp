#include "worker/worker.h"

#include <unistd.h>

#include <cmath>

#include "base/bytes.h"
#include "base/digest.h"
#include "base/log.h"
#include "config/settings.h"
#include "exchange/compression.h"
#include "gpu/gpu_arena.h"
#include "state/same_weights.h"

namespace covey {
namespace {

using Kind = plan::Weight::Kind;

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

// Collective. Tells whether a product with fused multiply-adds has the same bits on every worker.
bool all_round_alike(const Group& group) {
  const Matrix product = Matrix::allocate(16, 16, DType::float32);
  const Matrix factor = kernels::noise(8, 16, DType::float32, 8);
  kernels::Product({{factor, factor, 0.3}}, 16, DType::float32, true).compute(0, product);
  std::array own = {checksum(as_text(product.span()))};
  std::vector<std::uint32_t> all(group.size());
  group.all_gather(own, all);
  const auto other = std::ranges::find_if(all, [&](std::uint32_t hash) { return hash != all[0]; });
  if (other != all.end() && group.rank() == 0) {
    log(group.communicator()->name(0), " and ", group.communicator()->name(static_cast<int>(other - all.begin())),
        " round products differently, so all turn off fused multiply-add; this is slower, but keeps their weights "
        "identical");
  }
  return other == all.end();
}

}  // namespace

Arrangement::Arrangement(const Worker& worker, std::uint64_t id, plan::Plan chosen)
    : plan(std::move(chosen)),
      pieces(worker.arena, plan.holdings(worker.model, worker.group.rank()), plan.shares),
      inbox(worker.communicator, mix(id, 0), pieces),
      factors(worker.communicator, mix(id, 1), worker.arena, pieces),
      exchanges({worker.group, mix(id, 4), worker.arena, pieces, worker.replicas, inbox, factors, worker.options_,
                 worker.threads, worker.fuses_},
                worker.model, plan),
      state(worker.communicator, mix(id, 2), worker.arena, pieces),
      shards(worker.communicator, mix(id, 3), worker.arena, pieces),
      staged(worker.communicator, mix(id, 5), worker.arena, pieces) {}

Worker::Worker(const Group& workers, const ModelDescription& description, TrainingOptions options, plan::Plan first)
    : group(workers),
      communicator(workers.communicator()),
      number(communicator->next_optimizer()),
      threads(std::max<std::size_t>(1, description.threads)),
      gpu(description.gpu),
      is_resident(gpu && gpu->is_resident()),
      model(as_matrices(description)),
      arena(description.parameters, description.shared_weights, description.shared_gradients, description.is_frozen),
      replicas(communicator, mix(mix(communicator->context(), number), 0), arena),
      observer(communicator->engine(), arena.size()),
      is_gradient_spare(arena.size()),
      pid_(getpid()),
      options_(std::move(options)),
      fuses_(all_round_alike(group)) {
  // The servers and the step on a GPU compress for themselves.
  for (std::size_t parameter = 0; parameter < model.size() && has_plan(options_) && !is_resident; ++parameter)
    model[parameter].compressed = cost_of_compression(arena.parameter(parameter), options_);
  arrangement_ = arrange(std::move(first));
  if (!is_resident && !description.fills_meta_parameters) use_huge_pages();
  group.barrier();  // After this, every worker's windows are open.
  if (!description.has_same_weights) start_from_rank_zero(description);
}

void Worker::use_huge_pages() const {
  for_whole_stretches([&](std::size_t offset, std::size_t bytes) {
    arena.is_sparse() ? arena.memory(Arena::weights)->gather_into_huge_pages(offset, bytes)
                      : replicas.use_huge_pages(offset, bytes);
  });
}

void Worker::release_gradient(std::size_t parameter) const {
  if (!gpu) arena.memory(Arena::gradients)->release(arena.offsets()[parameter], arena.parameter(parameter).bytes());
}

std::unique_ptr<Arrangement> Worker::arrange(plan::Plan plan) {
  const std::uint64_t id = mix(mix(communicator->context(), number), ++arrangements_);
  return std::make_unique<Arrangement>(*this, id, std::move(plan));
}

void Worker::start_from_rank_zero(const ModelDescription& description) {
  std::uint64_t seed = description.seed;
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
  take_weights_of_rank_zero(group, arena, [&](std::size_t parameter) {
    return now().holding(parameter).is_replicated() && description.parameters[parameter].data != nullptr;
  });
  communicator->engine().regions().synchronise();
  group.barrier();
}

void Worker::rearrange(plan::Plan plan, std::span<const Rule> rules) {
  arrivals.wait_for_all();
  if (before_rearranging) before_rearranging();
  now().inbox.release();
  auto next = arrange(std::move(plan));
  constexpr std::size_t kBytesBetweenReleases = 8 * kMiB;
  for (std::size_t parameter = 0, moved_bytes = 0; parameter < arena.size(); ++parameter) {
    next->state.set_updates(parameter, now().state.updates(parameter));
    const auto names = state_names(rules[parameter]);
    for (std::size_t slot = 0; slot < kStateSlots && next->state.updates(parameter) > 0; ++slot) {
      if (!names[slot].empty()) next->state.take_over(now().state, parameter, slot);
    }
    if (next->holding(parameter).is_held_by(group.rank())) {
      if (now().staged.fetch(parameter) && gpu)
        gpu->put(Arena::weights, [&](std::size_t one) { return one == parameter; });
    } else if (now().holding(parameter).is_staged()) {
      next->staged.outdate(parameter);
    }
    if (next->holding(parameter).is_split()) next->shards.keep(parameter, arena.parameter(parameter).data);
    // The old state goes as the new one comes, so that the two are never both whole.
    moved_bytes += next->state.updates(parameter) > 0 ? arena.parameter(parameter).bytes() : 0;
    if (moved_bytes < kBytesBetweenReleases) continue;
    group.barrier();
    now().state.release_up_to(parameter);
    moved_bytes = 0;
  }
  communicator->engine().regions().synchronise();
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
    while (end < arena.size() && now().holding(end).is_replicated()) ++end;
    if (end > first) body(arena.offsets()[first], arena.offsets()[end] - arena.offsets()[first]);
  }
}

}  // namespace covey
