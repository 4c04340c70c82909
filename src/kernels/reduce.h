#pragma once

#include "covey/buffer.h"

/// Element-wise kernels, in the widest SIMD that this CPU has. Pointers need no alignment beyond their element's.
namespace covey::kernels {

/// Copies bytes that another core has written or will read. The C library's copy is up to five times slower at that on
/// AMD processors, depending on how the two pointers are aligned.
void copy(void* to, const void* from, std::size_t bytes);

/// into[i] = op(into[i], from[i]), where `mean` sums. The bits do not depend on the order of the two operands, and
/// min and max pass a NaN on.
void reduce(DType dtype, Op op, void* into, const void* from, std::size_t count);

/// The rest take floating-point types only.
void divide(DType dtype, void* values, double divisor, std::size_t count);
bool all_finite(DType dtype, const void* values, std::size_t count);
double sum_of_squares(DType dtype, const void* values, std::size_t count);

/// These convert between float16 or bfloat16 and float32. Narrowing rounds to nearest even.
void widen(DType dtype, const void* from, float* to, std::size_t count);
void narrow(DType dtype, const float* from, void* to, std::size_t count);

}  // namespace covey::kernels
