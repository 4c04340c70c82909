#pragma once

#include <nanobind/ndarray.h>

#include "base/matrix.h"

namespace covey::python {

using Bytes = nanobind::ndarray<nanobind::numpy, std::uint8_t, nanobind::ndim<1>>;

/// The result keeps the matrix's memory alive for an array.
inline nanobind::capsule owner_of(const Matrix& matrix) {
  return nanobind::capsule(new Matrix(matrix), [](void* held) noexcept { delete static_cast<Matrix*>(held); });
}

inline Bytes lend_bytes(const Matrix& matrix) { return {matrix.data, {matrix.span().size()}, owner_of(matrix)}; }

}  // namespace covey::python
