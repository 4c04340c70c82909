#pragma once

#include "covey/training.h"

/// Lossy encodings of float32 values. Every count must fill whole cache lines of floats.
///
/// In `int8`, each run of 256 values shares one scale, which maps the largest to 127. A run that is not finite decodes
/// to NaN.
namespace covey::kernels {

constexpr std::size_t kInt8Run = 256;

std::size_t encoded_bytes(Compression form, std::size_t count);
void encode(Compression form, const float* values, std::size_t count, std::byte* to);
void decode(Compression form, const std::byte* from, std::size_t count, float* values);

}  // namespace covey::kernels
