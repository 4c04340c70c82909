#include "kernels/product.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/product.cpp"
#include <hwy/foreach_target.h>  // Compiles the next block once per instruction set.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace covey::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using Tag = hn::CappedTag<T, kCacheLine / sizeof(T)>;

// A *tile* of the result, six rows by two vectors, stays in registers. The right factors are laid out in *panels* as
// wide as a tile, and the left ones in *strips* as high as one, so that both are read in order.
constexpr std::size_t kTileRows = 6;

template <class T>
void pack_panels_as(std::span<const Factors> terms, std::size_t columns, T* to) {
  const Tag<T> tag;
  const std::size_t lanes = hn::Lanes(tag);
  for (std::size_t first = 0; first < columns; first += 2 * lanes) {
    const std::size_t rest = columns - first;
    for (const Factors& term : terms) {
      const T* from = term.right.as<T>().data() + first;
      for (std::size_t row = 0; row < term.right.rows; ++row, to += 2 * lanes) {
        hn::Store(hn::LoadN(tag, from + row * columns, rest), tag, to);
        hn::Store(rest > lanes ? hn::LoadN(tag, from + row * columns + lanes, rest - lanes) : hn::Zero(tag), tag,
                  to + lanes);
      }
    }
  }
}

template <class T>
void pack_strips(std::span<const Factors> terms, std::size_t first, std::size_t rows, std::size_t depth, T* to) {
  for (const Factors& term : terms) {
    const auto weight = static_cast<T>(term.weight);
    for (std::size_t row = 0; row < term.left.rows; ++row, to += kTileRows) {
      const T* from = term.left.as<T>().data() + row * term.left.columns + first;
      for (std::size_t top = 0; top < rows; top += kTileRows) {
        for (std::size_t i = 0; i < kTileRows; ++i) to[top * depth + i] = top + i < rows ? from[top + i] * weight : 0;
      }
    }
  }
}

template <class T, bool kFused>
HWY_INLINE void tile(const T* strip, const T* panel, std::size_t depth, T* out, std::size_t stride, std::size_t rows,
                     std::size_t columns) {
  const Tag<T> tag;
  const std::size_t lanes = hn::Lanes(tag);
  // Named one by one, since some instruction sets have no arrays of vectors.
  auto a0 = hn::Zero(tag), a1 = a0, b0 = a0, b1 = a0, c0 = a0, c1 = a0;
  auto d0 = a0, d1 = a0, e0 = a0, e1 = a0, f0 = a0, f1 = a0;
  for (std::size_t k = 0; k < depth; ++k, strip += kTileRows, panel += 2 * lanes) {
    const auto low = hn::Load(tag, panel);
    const auto high = hn::Load(tag, panel + lanes);
    const auto add = [&](std::size_t row, auto& first, auto& second) HWY_ATTR {
      const auto value = hn::Set(tag, strip[row]);
      first = kFused ? hn::MulAdd(value, low, first) : hn::Add(hn::Mul(value, low), first);
      second = kFused ? hn::MulAdd(value, high, second) : hn::Add(hn::Mul(value, high), second);
    };
    add(0, a0, a1), add(1, b0, b1), add(2, c0, c1), add(3, d0, d1), add(4, e0, e1), add(5, f0, f1);
  }
  const auto store = [&](std::size_t row, auto first, auto second) HWY_ATTR {
    if (row >= rows) return;
    if (columns >= 2 * lanes) {
      hn::StoreU(first, tag, out + row * stride);
      hn::StoreU(second, tag, out + row * stride + lanes);
      return;
    }
    hn::StoreN(first, tag, out + row * stride, columns);
    if (columns > lanes) hn::StoreN(second, tag, out + row * stride + lanes, columns - lanes);
  };
  store(0, a0, a1), store(1, b0, b1), store(2, c0, c1), store(3, d0, d1), store(4, e0, e1), store(5, f0, f1);
}

template <class T, bool kFused>
void multiply_as(std::span<const Factors> terms, const Matrix& panels, std::size_t first_row, const Matrix& out) {
  const std::size_t depth = panels.rows;
  const std::size_t width = 2 * hn::Lanes(Tag<T>());
  const Matrix room = Matrix::allocate(kProductRows, depth, out.dtype);
  T* const strips = room.as<T>().data();
  for (std::size_t first = 0; first < out.rows; first += kProductRows) {
    const std::size_t rows = std::min(kProductRows, out.rows - first);
    pack_strips(terms, first_row + first, rows, depth, strips);
    for (std::size_t left = 0; left < out.columns; left += width) {
      for (std::size_t top = 0; top < rows; top += kTileRows) {
        tile<T, kFused>(strips + top * depth, panels.as<T>().data() + left * depth, depth,
                        out.as<T>().data() + (first + top) * out.columns + left, out.columns, rows - top,
                        out.columns - left);
      }
    }
  }
}

template <class T>
void scatter_as(std::span<const Factors> terms, std::int64_t first_row, const Matrix& out) {
  std::ranges::fill(out.as<T>(), 0);
  for (const Factors& term : terms) {
    const auto numbers = term.left.as<std::int64_t>();
    const auto weight = static_cast<T>(term.weight);
    for (auto at = std::ranges::lower_bound(numbers, first_row); at != numbers.end(); ++at) {
      if (*at < first_row || static_cast<std::size_t>(*at - first_row) >= out.rows) break;
      const T* from = term.right.as<T>().data() + (at - numbers.begin()) * out.columns;
      T* to = out.as<T>().data() + (*at - first_row) * out.columns;
      for (std::size_t column = 0; column < out.columns; ++column) to[column] += from[column] * weight;
    }
  }
}

void pack_panels(std::span<const Factors> terms, std::size_t columns, const Matrix& panels) {
  if (panels.dtype == DType::float64) return pack_panels_as(terms, columns, panels.as<double>().data());
  return pack_panels_as(terms, columns, panels.as<float>().data());
}

void multiply(std::span<const Factors> terms, const Matrix& panels, bool fused, std::size_t first_row,
              const Matrix& out) {
  if (out.dtype == DType::float64) {
    return (fused ? multiply_as<double, true> : multiply_as<double, false>)(terms, panels, first_row, out);
  }
  return (fused ? multiply_as<float, true> : multiply_as<float, false>)(terms, panels, first_row, out);
}

void scatter(std::span<const Factors> terms, std::size_t first_row, const Matrix& out) {
  return (out.dtype == DType::float64 ? scatter_as<double> : scatter_as<float>)(terms, first_row, out);
}

}  // namespace covey::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace covey::kernels {

HWY_EXPORT(pack_panels);
HWY_EXPORT(multiply);
HWY_EXPORT(scatter);

Product::Product(std::vector<Factors> terms, std::size_t columns, DType dtype, bool fused)
    : terms_(std::move(terms)), fused_(fused), by_number_(terms_.empty() || !is_float(terms_[0].left.dtype)) {
  if (by_number_) return;
  std::size_t depth = 0;
  for (const Factors& term : terms_) depth += term.right.rows;
  panels_ = Matrix::allocate(depth, round_up(columns, 2 * kCacheLine / size_of(dtype)), dtype);
  HWY_DYNAMIC_DISPATCH(pack_panels)(terms_, columns, panels_);
}

void Product::compute(std::size_t first_row, const Matrix& out) const {
  if (by_number_) return HWY_DYNAMIC_DISPATCH(scatter)(terms_, first_row, out);
  HWY_DYNAMIC_DISPATCH(multiply)(terms_, panels_, fused_, first_row, out);
}

void use_baseline_instructions() { hwy::DisableTargets(~HWY_STATIC_TARGET); }

}  // namespace covey::kernels
#endif
