#include "worker/edited_state.h"

#include "base/bytes.h"
#include "base/digest.h"
#include "base/text.h"

namespace covey {
namespace {

using Edits = std::map<std::size_t, EditedState::Edit>;

class Overlay final : public OptimizerState {
 public:
  Overlay(const Edits& edits, const OptimizerState& state, const Arena& arena)
      : OptimizerState(arena), edits_(edits), state_(state) {}

  void read(std::size_t parameter, std::size_t slot, std::span<std::byte> whole) const override {
    if (!edits_.contains(parameter)) return state_.read(parameter, slot, whole);
    const std::vector<std::byte>& values = edits_.at(parameter).slots.at(slot);
    if (values.empty()) return void(std::ranges::fill(whole, std::byte{}));
    if (values.size() != whole.size()) fail("the edited state of ", arena_.parameter(parameter).name, " does not fit");
    std::ranges::copy(values, whole.begin());
  }
  [[nodiscard]] std::int64_t updates(std::size_t parameter) const override {
    return edits_.contains(parameter) ? edits_.at(parameter).updates : state_.updates(parameter);
  }
  void write(std::size_t /*parameter*/, std::size_t /*slot*/, std::span<const std::byte> /*whole*/) override {
    fail("this view of the optimizer's state is for reading");
  }
  void set_updates(std::size_t parameter, std::int64_t /*count*/) override { write(parameter, 0, {}); }

 private:
  const Edits& edits_;
  const OptimizerState& state_;
};

}  // namespace

std::uint64_t EditedState::hash() const {
  std::uint64_t hash = 0;
  for (const auto& [parameter, edit] : edits_) {
    hash = mix(mix(hash, parameter), edit.updates);
    for (const auto& values : edit.slots) hash = mix(hash, checksum(as_text(std::span(values))));
  }
  return edits_.empty() ? 0 : hash | 1U;
}

void EditedState::write_to(OptimizerState& state) const {
  for (const auto& [parameter, edit] : edits_) {
    state.set_updates(parameter, edit.updates);
    for (std::size_t slot = 0; slot < kStateSlots; ++slot) state.write(parameter, slot, edit.slots[slot]);
  }
}

std::unique_ptr<OptimizerState> EditedState::over(const OptimizerState& state, const Arena& arena) const {
  return std::make_unique<Overlay>(edits_, state, arena);
}

}  // namespace covey
