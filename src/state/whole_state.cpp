#include "state/whole_state.h"

#include "base/bytes.h"
#include "base/parallel.h"

namespace covey {

WholeState::WholeState(const Arena& arena) : OptimizerState(arena), offsets_{0}, updates_(arena.size()) {
  for (std::size_t parameter = 0; parameter < size(); ++parameter) {
    const std::size_t widening = size_of(describe(parameter).dtype) / size_of(arena.parameter(parameter).dtype);
    offsets_.push_back(offsets_.back() + (arena.offsets()[parameter + 1] - arena.offsets()[parameter]) * widening);
  }
  offsets_.back() = slot_stride(offsets_.back());
  memory_ = net::Memory::make_private(kStateSlots * offsets_.back(), arena.is_sparse());
}

std::span<std::byte> WholeState::of(std::size_t parameter, std::size_t slot) const {
  return {memory_->data() + slot * offsets_.back() + offsets_.at(parameter), describe(parameter).bytes()};
}

void WholeState::read(std::size_t parameter, std::size_t slot, std::span<std::byte> whole) const {
  check_fits(parameter, slot, whole.size());
  std::ranges::copy(of(parameter, slot), whole.begin());
}

void WholeState::write(std::size_t parameter, std::size_t slot, std::span<const std::byte> whole) {
  if (!whole.empty()) check_fits(parameter, slot, whole.size());
  const std::span<std::byte> state = of(parameter, slot);
  if (whole.empty() && !all_zero(state)) std::ranges::fill(state, std::byte{});
  std::ranges::copy(whole, state.begin());
}

void WholeState::update(std::size_t parameter, const Rule& rule, double scale, std::size_t threads) {
  const Tensor& tensor = arena_.parameter(parameter);
  const std::size_t widening = size_of(kernels::state_dtype(tensor.dtype)) / size_of(tensor.dtype);
  const std::int64_t step = ++updates_[parameter];
  in_blocks(threads, round_up(tensor.bytes(), kCacheLine), kParallelBytes, [&](std::size_t first, std::size_t bytes) {
    const std::array term = {kernels::Term{arena_.gradient(parameter) + first, 1}};
    kernels::Weights weights{.own = tensor.data + first, .step = step};
    for (std::size_t slot = 0; slot < kStateSlots; ++slot)
      weights.state.at(slot) = memory_->data() + slot * offsets_.back() + offsets_[parameter] + first * widening;
    kernels::update(rule, {tensor.dtype, bytes / size_of(tensor.dtype), Op::sum, term, scale}, weights);
  });
}

void copy_state(const OptimizerState& from, OptimizerState& to, std::span<const Rule> rules) {
  std::vector<std::byte> whole;
  for (std::size_t parameter = 0; parameter < rules.size(); ++parameter) {
    const std::int64_t updates = rules[parameter].kind == Rule::Kind::none ? 0 : from.updates(parameter);
    const auto names = state_names(rules[parameter]);
    for (std::size_t slot = 0; slot < kStateSlots && updates > 0; ++slot) {
      if (names.at(slot).empty()) continue;
      whole.resize(from.describe(parameter).bytes());
      from.read(parameter, slot, whole);
      to.write(parameter, slot, whole);
    }
    to.set_updates(parameter, updates);
  }
}

}  // namespace covey
