#include "elastic/elastic_state.h"

#include "base/bytes.h"
#include "group/on_rank.h"
#include "state/same_weights.h"

namespace covey {
namespace {

void broadcast_state(const Group& group, WholeState& state) {
  std::vector<std::int64_t> updates(state.size());
  std::vector<std::uint8_t> used(state.size() * kStateSlots);
  for (std::size_t index = 0; index < used.size() && group.rank() == 0; ++index) {
    const std::size_t parameter = index / kStateSlots;
    updates[parameter] = state.updates(parameter);
    used[index] = updates[parameter] > 0 && !all_zero(state.of(parameter, index % kStateSlots));
  }
  group.broadcast(updates);
  group.broadcast(used);
  for (std::size_t index = 0; index < used.size(); ++index) {
    const std::size_t parameter = index / kStateSlots;
    state.set_updates(parameter, updates[parameter]);
    if (used[index] != 0) group.broadcast(state.of(parameter, index % kStateSlots));
    if (used[index] == 0 && group.rank() > 0) state.write(parameter, index % kStateSlots, {});
  }
}

}  // namespace

ElasticState::ElasticState(const ModelDescription& given)
    : arena(given.parameters, given.shared_weights, {}, given.is_frozen),
      model(given),
      buffers(given.buffers.size()),
      replication(arena, buffers),
      carried(std::make_unique<CarriedState>(arena)) {
  model.shared_weights = arena.memory(Arena::weights);
  model.shared_gradients = arena.memory(Arena::gradients);
}

void ElasticState::move_buffers(std::span<const std::span<std::byte>> places) {
  for (std::size_t index = 0; index < places.size(); ++index) model.buffers.at(index).data = places[index].data();
}

void ElasticState::let_buffers_go() {
  for (std::size_t index = 0; index < buffers.size(); ++index) model.buffers[index].data = buffers[index].data();
}

void ElasticState::remember_buffers() {
  for (std::size_t index = 0; index < buffers.size(); ++index) {
    const std::span<std::byte> values = model.buffers[index].span();
    if (values.data() != buffers[index].data()) buffers[index].assign(values.begin(), values.end());
  }
}

void ElasticState::prepare_for_generation() {
  for (std::size_t index = 0; index < buffers.size(); ++index) {
    if (std::byte* const place = model.buffers[index].data; place != buffers[index].data())
      std::ranges::copy(buffers[index], place);
  }
  for (std::size_t index = 0; index < arena.size(); ++index) model.parameters[index] = arena.parameter(index);
  arena.memory(Arena::gradients)->become(*net::Memory::make_shared(arena.bytes()));
  replication.has_voted = false;
}

void ElasticState::copy_state_if_due(Resumable& strategy) {
  constexpr double kLongestInterval = 10;
  constexpr double kTimesItsCost = 20;
  if (!next_copy_.passed()) return;
  const auto began = Clock::now();
  auto fresh = std::make_unique<CarriedState>(arena);
  strategy.copy_state_out(*fresh);
  carried = std::move(fresh);
  copy_interval_ = std::min(2 * copy_interval_, kLongestInterval);
  next_copy_ = Deadline(std::max(copy_interval_, kTimesItsCost * seconds_since(began)));
}

void ElasticState::hand_over(const Group& group, bool with_weights) {
  if (with_weights) {
    take_weights_of_rank_zero(group, arena);
    return broadcast_state(group, replication.state);
  }
  broadcast_state(group, carried->own);
  broadcast_state(group, carried->outer);
  carried->outer_settings = on_rank(group, 0, [&] { return carried->outer_settings; });
}

}  // namespace covey
