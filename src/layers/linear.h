#pragma once

#include "covey/buffer.h"

/// A linear layer's weight gradient is the product of two thin matrices: the output's gradient and the input. Adapters
/// compute it straight into the arena, by these rules.
namespace covey::linear {

/// How many rows of the gradient to compute at a time. A BLAS zeroes its whole result before it adds to it, which
/// costs a second trip to memory unless the result fits in the cache.
std::size_t rows_per_block(std::size_t row_bytes);

/// Returns true if the product, of `elements` numbers, cannot hold a NaN or an infinity. It returns false without
/// looking if a scan of the product is cheaper.
bool product_is_finite(const Buffer& left, const Buffer& right, std::size_t elements);

/// Whether PyTorch's operator of that name, such as "relu" or "relu_", or its node in autograd's graph, such as
/// "ReluBackward0", treats each element by itself. Such functions may stand between a pair of split layers.
bool is_element_wise(std::string_view name);

}  // namespace covey::linear
