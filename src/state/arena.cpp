#include "state/arena.h"

#include <algorithm>

#include "base/elements.h"
#include "base/text.h"

namespace covey {

Arena::Arena(std::vector<Tensor> parameters) : parameters_(std::move(parameters)), offsets_{0} {
  for (const Tensor& parameter : parameters_) {
    if (!is_float(parameter.dtype)) {
      fail("parameter ", parameter.name, " is ", parameter.type(), "; only floating-point types can be trained");
    }
    offsets_.push_back(offsets_.back() + round_up(parameter.bytes(), kCacheLine));
  }
  weights_ = net::Memory::make_shared(bytes());
  gradients_ = net::Memory::make_shared(bytes());
  for (std::size_t index = 0; index < size(); ++index) {
    std::byte* place = data(weights) + offsets_[index];
    if (parameters_[index].data != nullptr) std::ranges::copy(parameters_[index].span(), place);
    parameters_[index].data = place;
  }
}

}  // namespace covey
