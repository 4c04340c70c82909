#pragma once

#include "base/matrix.h"

/// The passes of a power iteration over a matrix M, in float32 or float64.
///
/// M is approximated by the product of two thin factors. Both are stored with one row for each of the *rank* vectors:
/// `left` has as many columns as M has rows, and `right` has as many columns as M.
namespace covey::kernels {

/// These three work on `rows`, which are the rows of M from `first_row` on.
/// rows += weight * from
void add_rows(const Matrix& rows, const Matrix& from, double weight);
/// rows -= their part of the product of `left` and `right`
void subtract_low_rank(const Matrix& rows, std::size_t first_row, const Matrix& left, const Matrix& right);
/// Sets these rows' part of `left` to weight * rows * right transposed.
void project_rows(const Matrix& rows, std::size_t first_row, const Matrix& right, double weight, const Matrix& left);

/// These columns of `right` become weight * left * M.
void project_columns(const Matrix& matrix, std::size_t first_column, std::size_t columns, const Matrix& left,
                     double weight, const Matrix& right);

/// Applies Gram-Schmidt to the rows, with the same bits on every CPU. A row that depends on those before it becomes
/// zeros, and one that is not finite stays so.
void orthonormalise(const Matrix& factor);

}  // namespace covey::kernels
