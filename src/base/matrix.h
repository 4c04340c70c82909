#pragma once

#include <memory>

#include "base/elements.h"

namespace covey {

/// A rectangle within a matrix.
struct Block {
  std::size_t first_row = 0;
  std::size_t rows = 0;
  std::size_t first_column = 0;
  std::size_t columns = 0;

  [[nodiscard]] std::size_t count() const { return rows * columns; }
  bool operator==(const Block&) const = default;
};

/// A dense, row-major matrix.
struct Matrix {
  std::byte* data = nullptr;
  std::size_t rows = 0;
  std::size_t columns = 0;
  DType dtype = DType::float32;
  std::shared_ptr<void> keeper;  ///< Keeps `data` alive. It is null if the memory is borrowed.

  /// The memory is aligned to a cache line, and is not cleared.
  static Matrix allocate(std::size_t rows, std::size_t columns, DType dtype);

  [[nodiscard]] std::size_t count() const { return rows * columns; }
  [[nodiscard]] std::size_t row_bytes() const { return columns * size_of(dtype); }
  [[nodiscard]] std::span<std::byte> span() const { return {data, rows * row_bytes()}; }
  [[nodiscard]] std::byte* row(std::size_t index) const { return data + index * row_bytes(); }
  [[nodiscard]] Matrix slice(std::size_t first, std::size_t length) const {
    return {row(first), length, columns, dtype, keeper};
  }
  template <class T>
  [[nodiscard]] std::span<T> as() const {
    return {reinterpret_cast<T*>(data), count()};
  }

  /// These copy between a block of this matrix and a dense buffer of the block's size.
  void copy_out(const Block& block, std::byte* to) const;
  void copy_in(const Block& block, const std::byte* from) const;
};

}  // namespace covey
