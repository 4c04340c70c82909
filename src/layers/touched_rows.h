#pragma once

#include <vector>

#include "kernels/product.h"

namespace covey {

/// The rows of a block of an embedding that some look-ups touched.
class TouchedRows {
 public:
  /// `numbers` is one column of int64. The `padding` row counts as untouched.
  TouchedRows(const Matrix& numbers, const Block& block, std::int64_t padding);

  [[nodiscard]] std::size_t count() const { return count_; }
  /// Fills factors of count() rows: each touched row's number within the block, and the sum of its rows of `gradient`.
  void sum(const Matrix& gradient, const kernels::Factors& into) const;
  /// Adds each row of `gradient` to its row of `block`.
  void add(const Matrix& gradient, const Matrix& block) const;

 private:
  std::vector<std::pair<std::int64_t, std::size_t>> rows_and_look_ups_;
  std::size_t count_ = 0;
};

}  // namespace covey
