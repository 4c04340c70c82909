#include "kernels/low_rank.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/low_rank.cpp"
#include <hwy/foreach_target.h>  // Compiles the next block once per instruction set.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace covey::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
T* row_of(const Matrix& matrix, std::size_t row) {
  return reinterpret_cast<T*>(matrix.row(row));
}

// Up to this many rows go into one pass over their target.
constexpr std::size_t kSources = 8;

template <class T, std::size_t kCount>
struct Sources {
  std::array<const T*, kCount> rows;
  std::array<T, kCount> weights;
};

template <class T, std::size_t kCount>
HWY_INLINE void add_sources(T* HWY_RESTRICT target, std::size_t columns, const Sources<T, kCount> sources) {
  const hn::ScalableTag<T> tag;
  std::size_t i = 0;
  for (; i + hn::Lanes(tag) <= columns; i += hn::Lanes(tag)) {
    auto sum = hn::LoadU(tag, target + i);
    for (std::size_t k = 0; k < kCount; ++k)
      sum = hn::MulAdd(hn::LoadU(tag, sources.rows[k] + i), hn::Set(tag, sources.weights[k]), sum);
    hn::StoreU(sum, tag, target + i);
  }
  for (; i < columns; ++i) {
    for (std::size_t k = 0; k < kCount; ++k) target[i] += sources.rows[k][i] * sources.weights[k];
  }
}

// Takes `kSources` rows of `matrix` from `first` on. Past the matrix's end, it repeats the first with weight zero.
template <class T, class Weight>
Sources<T, kSources> sources_from(const Matrix& matrix, std::size_t first, std::size_t first_column, Weight weight) {
  Sources<T, kSources> sources;
  for (std::size_t k = 0; k < kSources; ++k) {
    const bool exists = first + k < matrix.rows;
    sources.rows[k] = row_of<T>(matrix, exists ? first + k : first) + first_column;
    sources.weights[k] = exists ? weight(first + k) : 0;
  }
  return sources;
}

template <class T>
void add_rows_as(const Matrix& rows, const Matrix& from, double weight) {
  add_sources<T, 1>(row_of<T>(rows, 0), rows.count(), {{row_of<T>(from, 0)}, {static_cast<T>(weight)}});
}

template <class T>
void subtract_as(const Matrix& rows, std::size_t first_row, const Matrix& left, const Matrix& right) {
  for (std::size_t first = 0; first < right.rows; first += kSources) {
    for (std::size_t row = 0; row < rows.rows; ++row) {
      const auto weight = [&](std::size_t k) { return -row_of<T>(left, k)[first_row + row]; };
      add_sources(row_of<T>(rows, row), rows.columns, sources_from<T>(right, first, 0, weight));
    }
  }
}

template <class T>
void project_rows_as(const Matrix& rows, std::size_t first_row, const Matrix& right, double weight,
                     const Matrix& left) {
  constexpr std::size_t kAtOnce = 4;
  const hn::ScalableTag<T> tag;
  for (std::size_t first = 0; first < right.rows; first += kAtOnce) {
    std::array<const T*, kAtOnce> basis{};
    for (std::size_t k = 0; k < kAtOnce; ++k) basis[k] = row_of<T>(right, std::min(first + k, right.rows - 1));
    for (std::size_t row = 0; row < rows.rows; ++row) {
      const T* const values = row_of<T>(rows, row);
      auto sum0 = hn::Zero(tag);
      auto sum1 = sum0;
      auto sum2 = sum0;
      auto sum3 = sum0;
      std::size_t i = 0;
      for (; i + hn::Lanes(tag) <= rows.columns; i += hn::Lanes(tag)) {
        const auto value = hn::LoadU(tag, values + i);
        sum0 = hn::MulAdd(value, hn::LoadU(tag, basis[0] + i), sum0);
        sum1 = hn::MulAdd(value, hn::LoadU(tag, basis[1] + i), sum1);
        sum2 = hn::MulAdd(value, hn::LoadU(tag, basis[2] + i), sum2);
        sum3 = hn::MulAdd(value, hn::LoadU(tag, basis[3] + i), sum3);
      }
      const std::array<T, kAtOnce> sums = {
          hn::GetLane(hn::SumOfLanes(tag, sum0)), hn::GetLane(hn::SumOfLanes(tag, sum1)),
          hn::GetLane(hn::SumOfLanes(tag, sum2)), hn::GetLane(hn::SumOfLanes(tag, sum3))};
      for (std::size_t k = 0; k < std::min(kAtOnce, right.rows - first); ++k) {
        row_of<T>(left, first + k)[first_row + row] =
            static_cast<T>(weight) * std::inner_product(values + i, values + rows.columns, basis[k] + i, sums[k]);
      }
    }
  }
}

template <class T>
void project_columns_as(const Matrix& matrix, std::size_t first_column, std::size_t columns, const Matrix& left,
                        double weight, const Matrix& right) {
  for (std::size_t k = 0; k < right.rows; ++k) std::fill_n(row_of<T>(right, k) + first_column, columns, 0);
  for (std::size_t first = 0; first < matrix.rows; first += kSources) {
    for (std::size_t k = 0; k < right.rows; ++k) {
      const auto of_row = [&](std::size_t row) { return static_cast<T>(weight) * row_of<T>(left, k)[row]; };
      add_sources(row_of<T>(right, k) + first_column, columns, sources_from<T>(matrix, first, first_column, of_row));
    }
  }
}

void add_rows_native(const Matrix& rows, const Matrix& from, double weight) {
  (rows.dtype == DType::float64 ? add_rows_as<double> : add_rows_as<float>)(rows, from, weight);
}

void subtract_native(const Matrix& rows, std::size_t first_row, const Matrix& left, const Matrix& right) {
  (rows.dtype == DType::float64 ? subtract_as<double> : subtract_as<float>)(rows, first_row, left, right);
}

void project_rows_native(const Matrix& rows, std::size_t first_row, const Matrix& right, double weight,
                         const Matrix& left) {
  (rows.dtype == DType::float64 ? project_rows_as<double> : project_rows_as<float>)(rows, first_row, right, weight,
                                                                                    left);
}

void project_columns_native(const Matrix& matrix, std::size_t first_column, std::size_t columns, const Matrix& left,
                            double weight, const Matrix& right) {
  (matrix.dtype == DType::float64 ? project_columns_as<double>
                                  : project_columns_as<float>)(matrix, first_column, columns, left, weight, right);
}

}  // namespace covey::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace covey::kernels {

HWY_EXPORT(add_rows_native);
HWY_EXPORT(subtract_native);
HWY_EXPORT(project_rows_native);
HWY_EXPORT(project_columns_native);

namespace {

// The number of partial sums is fixed, so the bits do not depend on the width of the CPU's vectors.
double dot(std::span<const double> first, std::span<const double> second) {
  std::array<double, 8> sums{};
  std::size_t i = 0;
  for (; i + sums.size() <= first.size(); i += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += first[i + lane] * second[i + lane];
  }
  for (; i < first.size(); ++i) sums[0] += first[i] * second[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

// A row that shrinks below `tolerance` times its length is only rounding error, and becomes zeros.
template <class T>
void orthonormalise_as(const Matrix& factor, double tolerance) {
  std::vector<double> values(factor.as<T>().begin(), factor.as<T>().end());
  const auto row_at = [&](std::size_t row) { return std::span(values).subspan(row * factor.columns, factor.columns); };
  for (std::size_t row = 0; row < factor.rows; ++row) {
    const std::span<double> own = row_at(row);
    const double before = std::sqrt(dot(own, own));
    for (std::size_t earlier = 0; earlier < row; ++earlier) {
      const std::span<double> other = row_at(earlier);
      const double overlap = dot(own, other);
      for (std::size_t i = 0; i < own.size(); ++i) own[i] -= overlap * other[i];
    }
    const double length = std::sqrt(dot(own, own));
    const double scale = length <= tolerance * before ? 0 : 1 / length;
    for (double& value : own) value *= scale;
  }
  std::ranges::transform(values, factor.as<T>().begin(), [](double value) { return static_cast<T>(value); });
}

}  // namespace

void add_rows(const Matrix& rows, const Matrix& from, double weight) {
  HWY_DYNAMIC_DISPATCH(add_rows_native)(rows, from, weight);
}

void subtract_low_rank(const Matrix& rows, std::size_t first_row, const Matrix& left, const Matrix& right) {
  HWY_DYNAMIC_DISPATCH(subtract_native)(rows, first_row, left, right);
}

void project_rows(const Matrix& rows, std::size_t first_row, const Matrix& right, double weight, const Matrix& left) {
  HWY_DYNAMIC_DISPATCH(project_rows_native)(rows, first_row, right, weight, left);
}

void project_columns(const Matrix& matrix, std::size_t first_column, std::size_t columns, const Matrix& left,
                     double weight, const Matrix& right) {
  HWY_DYNAMIC_DISPATCH(project_columns_native)(matrix, first_column, columns, left, weight, right);
}

void orthonormalise(const Matrix& factor) {
  factor.dtype == DType::float64 ? orthonormalise_as<double>(factor, 1e-10) : orthonormalise_as<float>(factor, 1e-6);
}

}  // namespace covey::kernels
#endif
