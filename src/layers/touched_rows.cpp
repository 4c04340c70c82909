#include "layers/touched_rows.h"

#include <algorithm>
#include <utility>

#include "kernels/reduce.h"

namespace covey {

TouchedRows::TouchedRows(const Matrix& numbers, const Block& block, std::int64_t padding) {
  for (std::size_t look_up = 0; look_up < numbers.rows; ++look_up) {
    const std::int64_t number = numbers.as<std::int64_t>()[look_up];
    const std::size_t row = static_cast<std::size_t>(number) - block.first_row;
    if (number != padding && row < block.rows) rows_and_look_ups_.emplace_back(row, look_up);
  }
  std::ranges::sort(rows_and_look_ups_);
  for (std::int64_t last = -1; const auto& [row, look_up] : rows_and_look_ups_)
    count_ += std::exchange(last, row) != row ? 1 : 0;
}

void TouchedRows::sum(const Matrix& gradient, const kernels::Factors& into) const {
  const auto numbers = into.left.as<std::int64_t>();
  std::size_t filled = 0;
  for (const auto& [row, look_up] : rows_and_look_ups_) {
    if (filled > 0 && numbers[filled - 1] == row) {
      kernels::reduce(gradient.dtype, Op::sum, into.right.row(filled - 1), gradient.row(look_up), gradient.columns);
    } else {
      numbers[filled] = row;
      std::copy_n(gradient.row(look_up), gradient.row_bytes(), into.right.row(filled++));
    }
  }
}

void TouchedRows::add(const Matrix& gradient, const Matrix& block) const {
  for (const auto& [row, look_up] : rows_and_look_ups_) {
    kernels::reduce(gradient.dtype, Op::sum, block.row(row), gradient.row(look_up), gradient.columns);
  }
}

}  // namespace covey
