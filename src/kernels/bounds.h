#pragma once

#include "covey/buffer.h"

namespace covey::kernels {

/// True if the product of two factors cannot hold a NaN or an infinity. An embedding's `left` holds row numbers.
bool bounds_product(const Buffer& left, const Buffer& right);

}  // namespace covey::kernels
