#include "layers/linear.h"

#include <algorithm>

#include <array>

#include "base/elements.h"
#include "base/text.h"
#include "kernels/bounds.h"

namespace covey::linear {

std::size_t rows_per_block(std::size_t row_bytes) {
  constexpr std::size_t kMinRows = 256;
  return std::max(kMinRows, 2 * kMiB / std::max<std::size_t>(1, row_bytes) / kMinRows * kMinRows);
}

bool product_is_finite(const Buffer& left, const Buffer& right, std::size_t elements) {
  return 4 * (left.count + right.count) <= elements && left.dtype != DType::float16 &&
         kernels::bounds_product(left, right);
}

bool is_element_wise(std::string_view name) {
  // Dropout's node is "mul".
  static constexpr std::array kNames = {"relu",     "relu6",     "leakyrelu",   "gelu",    "silu",    "mish",
                                        "elu",      "selu",      "celu",        "tanh",    "sigmoid", "softplus",
                                        "hardtanh", "hardswish", "hardsigmoid", "dropout", "mul"};
  std::string plain = lower(name.substr(0, name.find("Backward")));
  std::erase(plain, '_');
  return std::ranges::count(kNames, plain) > 0;
}

}  // namespace covey::linear
