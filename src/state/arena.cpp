#include "state/arena.h"

#include <algorithm>

#include "base/elements.h"
#include "base/text.h"

namespace covey {

Arena::Arena(std::vector<Tensor> parameters, const std::shared_ptr<net::Memory>& shared_weights,
             const std::shared_ptr<net::Memory>& shared_gradients)
    : parameters_(std::move(parameters)), offsets_{0} {
  for (const Tensor& parameter : parameters_) {
    if (!is_float(parameter.dtype)) {
      fail("parameter ", parameter.name, " is ", parameter.type(), "; only floating-point types can be trained");
    }
    offsets_.push_back(offsets_.back() + round_up(parameter.bytes(), kCacheLine));
  }
  weights_ = shared_weights ? shared_weights : net::Memory::make_shared(bytes());
  gradients_ = shared_gradients ? shared_gradients : net::Memory::make_shared(bytes());
  for (std::size_t index = 0; index < size(); ++index) {
    std::byte* place = data(weights) + offsets_[index];
    if (parameters_[index].data != nullptr && !shared_weights) std::ranges::copy(parameters_[index].span(), place);
    parameters_[index].data = place;
  }
}

std::size_t Arena::bytes_for(std::span<const Tensor> parameters) {
  std::size_t bytes = 0;
  for (const Tensor& parameter : parameters) bytes += round_up(parameter.bytes(), kCacheLine);
  return bytes;
}

}  // namespace covey
