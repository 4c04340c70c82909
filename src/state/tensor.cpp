#include "state/tensor.h"

#include <cstring>
#include <numeric>

#include "base/text.h"

namespace covey {
namespace {

// Calls copy(offset in row-major order, offset in memory, length), all in bytes, until the tensor is covered.
template <class Copy>
void for_each_run(const Tensor& tensor, Copy copy) {
  if (tensor.count() == 0) return;
  if (tensor.strides.empty()) return copy(0, 0, tensor.bytes());
  const std::size_t width = size_of(tensor.dtype);
  for (std::size_t element = 0, count = tensor.count(); element < count; ++element) {
    std::size_t rest = element;
    std::size_t place = 0;
    for (std::size_t dimension = tensor.shape.size(); dimension-- > 0; rest /= tensor.shape[dimension]) {
      place += rest % tensor.shape[dimension] * tensor.strides[dimension];
    }
    copy(element * width, place * width, width);
  }
}

}  // namespace

std::size_t Tensor::count() const {
  return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies<>());
}

std::string Tensor::type() const { return cat(name_of(dtype), " [", join(shape), "]"); }

void move_tensors(std::span<Tensor> tensors, std::span<const std::span<std::byte>> places) {
  if (places.size() != tensors.size()) fail("the model had ", tensors.size(), " buffers and now has ", places.size());
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    Tensor& tensor = tensors[index];
    if (places[index].size() != tensor.bytes())
      fail("buffer ", tensor.name, " was ", tensor.type(), " and has changed size");
    tensor.data = places[index].data();
  }
}

void copy_to_row_major(const Tensor& tensor, std::byte* to) {
  for_each_run(tensor, [&](std::size_t flat, std::size_t place, std::size_t length) {
    std::memcpy(to + flat, tensor.data + place, length);
  });
}

void copy_from_row_major(const std::byte* from, const Tensor& tensor) {
  for_each_run(tensor, [&](std::size_t flat, std::size_t place, std::size_t length) {
    std::memcpy(tensor.data + place, from + flat, length);
  });
}

}  // namespace covey
