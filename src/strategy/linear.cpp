#include "strategy/linear.h"

#include <algorithm>

#include "base/elements.h"
#include "kernels/reduce.h"

namespace covey::linear {

std::size_t rows_per_block(std::size_t row_bytes) {
  constexpr std::size_t kMinRows = 256;
  return std::max(kMinRows, 2 * kMiB / std::max<std::size_t>(1, row_bytes) / kMinRows * kMinRows);
}

bool product_is_finite(const Buffer& left, const Buffer& right, std::size_t elements) {
  if (4 * (left.count + right.count) > elements || left.dtype == DType::float16) return false;
  // By Cauchy and Schwarz, no partial sum exceeds the product of the two norms.
  constexpr double kSafeSquare = 1e60;
  return kernels::sum_of_squares(left.dtype, left.data, left.count) *
             kernels::sum_of_squares(right.dtype, right.data, right.count) <
         kSafeSquare;
}

}  // namespace covey::linear
