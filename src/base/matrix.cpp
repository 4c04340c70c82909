#include "base/matrix.h"

#include <algorithm>
#include <cstdlib>

#include "base/text.h"

namespace covey {

Matrix Matrix::allocate(std::size_t rows, std::size_t columns, DType dtype) {
  const std::size_t bytes = round_up(rows * columns * size_of(dtype) + 1, kCacheLine);
  void* memory = std::aligned_alloc(kCacheLine, bytes);
  if (memory == nullptr) fail("out of memory for a matrix of ", rows, " by ", columns);
  return {static_cast<std::byte*>(memory), rows, columns, dtype, {memory, std::free}};
}

void Matrix::copy_out(const Block& block, std::byte* to) const {
  const std::size_t width = size_of(dtype);
  for (std::size_t index = 0; index < block.rows; ++index) {
    to = std::copy_n(row(block.first_row + index) + block.first_column * width, block.columns * width, to);
  }
}

void Matrix::copy_in(const Block& block, const std::byte* from) const {
  const std::size_t width = size_of(dtype);
  for (std::size_t index = 0; index < block.rows; ++index, from += block.columns * width) {
    std::copy_n(from, block.columns * width, row(block.first_row + index) + block.first_column * width);
  }
}

}  // namespace covey
