#include "strategy/strategy.h"

#include "base/text.h"

namespace covey {

std::shared_ptr<std::byte> Strategy::memory(Arena::Half half, std::size_t parameter) {
  const Parts own = parts();
  if (own.accelerator != nullptr) return own.accelerator->memory(half, parameter);
  return {own.arena->memory(half), own.arena->data(half) + own.arena->offsets().at(parameter)};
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
