#pragma once

#include <vector>

#include "base/matrix.h"

/// A linear layer's weight gradient is the product of two thin *factors*: the output's gradient, transposed, and the
/// input. An embedding's is alike, with the numbers of its rows on the left.
///
/// Every element is summed in the order of the factors' rows, whatever the width of the CPU's vectors and however the
/// result is cut up. So all workers get the same bits, which no BLAS promises.
namespace covey::kernels {

struct Factors {
  Matrix left;  ///< For an embedding, one column of int64 in rising order.
  Matrix right;
  double weight = 1;
};

/// Callers should ask for the result in blocks of this many rows, or of a multiple of it.
constexpr std::size_t kProductRows = 48;

/// Roughly how long a product with this left factor takes, where one with no zeros takes 1.
double relative_work(const Matrix& left);

/// The weighted sum of some products, in float32 or float64.
class Product {
 public:
  /// Without `fused`, it rounds each product before it adds, as CPUs without FMA must.
  Product(std::vector<Factors> terms, std::size_t columns, DType dtype, bool fused);

  /// Overwrites `out` with the rows from `first_row` on. Several threads may call it at once.
  void compute(std::size_t first_row, const Matrix& out) const;

 private:
  std::vector<Factors> terms_;
  bool fused_;
  bool by_number_;
  bool skips_zeros_ = false;
  Matrix panels_;
};

/// Returns pseudo-random values from -1 to 1 that depend only on the seed and their position.
Matrix noise(std::size_t rows, std::size_t columns, DType dtype, std::uint64_t seed);

/// Restricts this process's kernels to the instructions that every CPU of its family has.
void use_baseline_instructions();

}  // namespace covey::kernels
