#include "state/optimizer_state.h"

#include "base/text.h"

namespace covey {

Tensor OptimizerState::describe(std::size_t parameter) const {
  Tensor whole = arena_.parameter(parameter);
  whole.dtype = kernels::state_dtype(whole.dtype);
  whole.data = nullptr;
  return whole;
}

void OptimizerState::check_fits(std::size_t parameter, std::size_t slot, std::size_t bytes) const {
  const Tensor whole = describe(parameter);
  if (slot >= kStateSlots || bytes != whole.bytes()) fail("the state of ", whole.name, " must be ", whole.type());
}

}  // namespace covey
