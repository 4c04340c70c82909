#include "state/arena.h"

#include <algorithm>
#include <map>

#include "base/elements.h"
#include "base/text.h"

namespace covey {

Arena::Arena(std::vector<Tensor> parameters, const std::shared_ptr<net::Memory>& shared_weights,
             const std::shared_ptr<net::Memory>& shared_gradients, std::vector<bool> is_frozen)
    : parameters_(std::move(parameters)), is_frozen_(std::move(is_frozen)), offsets_{0} {
  is_frozen_.resize(size());
  std::size_t frozen_bytes = 0;
  for (std::size_t index = 0; const Tensor& parameter : parameters_) {
    frozen_bytes += is_frozen_[index++] ? parameter.bytes() : 0;
    if (!is_float(parameter.dtype)) {
      fail("parameter ", parameter.name, " is ", parameter.type(), "; only floating-point types can be trained");
    }
    offsets_.push_back(offsets_.back() + round_up(parameter.bytes(), kCacheLine));
  }
  constexpr std::size_t kNegligiblePart = 50;
  is_sparse_ = frozen_bytes > bytes() / kNegligiblePart;
  weights_ = shared_weights ? shared_weights : net::Memory::make_shared(bytes());
  gradients_ = shared_gradients ? shared_gradients : net::Memory::make_shared(bytes(), is_sparse_);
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

void refuse_aliases(std::span<const Tensor> parameters) {
  std::map<const std::byte*, std::string> names;
  for (const Tensor& tensor : parameters) {
    if (tensor.data == nullptr || tensor.count() == 0) continue;
    if (const auto [first, fresh] = names.emplace(tensor.data, tensor.name); !fresh) {
      fail(first->second, " and ", tensor.name,
           " are two parameters over the same memory; to tie them, give both places the same one");
    }
  }
}

}  // namespace covey
