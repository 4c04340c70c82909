#include "async/finite_buffers.h"

#include <cmath>
#include <cstring>
#include <utility>

#include "base/log.h"
#include "kernels/reduce.h"

namespace covey {

FiniteBuffers::FiniteBuffers(const std::vector<Tensor>& tensors) : tensors_(tensors), good_(tensors.size()) {
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    if (is_float(tensors_[index].dtype)) good_[index].resize(tensors_[index].bytes());
  }
  remember();
}

bool FiniteBuffers::has_changed(std::size_t index) const {
  return !good_[index].empty() && std::memcmp(good_[index].data(), tensors_[index].data, good_[index].size()) != 0;
}

void FiniteBuffers::remember() {
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    if (has_changed(index)) std::ranges::copy(tensors_[index].span(), good_[index].begin());
  }
}

void FiniteBuffers::restore_spoiled(bool step_was_skipped) {
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    const Tensor& tensor = tensors_[index];
    if (!has_changed(index) || kernels::all_finite(tensor.dtype, tensor.data, tensor.count())) continue;
    const auto has_nan = [&](const std::byte* values) {
      return std::isnan(kernels::sum_of_squares(tensor.dtype, values, tensor.count()));
    };
    const bool refuses_infinity = step_was_skipped || tensor.name.ends_with("running_var");
    const bool is_spoiled =
        (has_nan(tensor.data) && !has_nan(good_[index].data())) ||
        (refuses_infinity && kernels::all_finite(tensor.dtype, good_[index].data(), tensor.count()));
    if (!is_spoiled) continue;
    std::ranges::copy(good_[index], tensor.data);
    if (!std::exchange(has_logged_, true)) {
      log("a batch made the buffer ", tensor.name,
          " NaN or infinite; such buffers keep their earlier values, so that other workers do not get them");
    }
  }
}

}  // namespace covey
