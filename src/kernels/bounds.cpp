#include "kernels/bounds.h"

#include "kernels/reduce.h"

namespace covey::kernels {

bool bounds_product(const Buffer& left, const Buffer& right) {
  const auto square = [](const Buffer& factor) {
    return is_float(factor.dtype) ? kernels::sum_of_squares(factor.dtype, factor.data, factor.count) : 1;
  };
  // By Cauchy and Schwarz, no partial sum exceeds the product of the two norms.
  return square(left) * square(right) < (right.dtype == DType::float64 ? 1e300 : 1e72);
}

}  // namespace covey::kernels
