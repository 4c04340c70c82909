#include "strategy/strategy.h"

#include "base/text.h"
#include "state/model_values.h"

namespace covey {

std::shared_ptr<std::byte> Strategy::memory(Arena::Half half, std::size_t parameter) {
  const Parts own = parts();
  if (own.accelerator != nullptr) return own.accelerator->memory(half, parameter);
  return {own.arena->memory(half), own.arena->data(half) + own.arena->offsets().at(parameter)};
}

FrozenBase Strategy::frozen_base() {
  const Parts own = parts();
  const bool is_too_large = own.pipeline->planner().is_too_large();
  FrozenBase base;
  for (std::size_t parameter = 0; parameter < own.arena->size(); ++parameter) {
    if (!own.arena->is_frozen(parameter) || own.split_layers->is_split(parameter)) continue;
    const Tensor& tensor = own.arena->parameter(parameter);
    const bool is_elsewhere = is_too_large && !own.pipeline->holds(parameter);
    base[tensor.name] = is_elsewhere ? std::nullopt : std::optional(checksum_of(tensor));
  }
  return base;
}

void Strategy::use_stream(void* stream) {
  if (Accelerator* const accelerator = parts().accelerator) accelerator->use_stream(stream);
}

void Strategy::add_value(std::string_view name, double value) {
  constexpr std::size_t kMaxNameBytes = 256;
  if (name.empty() || name.size() > kMaxNameBytes)
    fail("a logged value's name has ", name.size(), " bytes; it must have 1 to ", kMaxNameBytes);
  if (RunRecord* const record = parts().record) record->add_value(name, value);
}

}  // namespace covey
