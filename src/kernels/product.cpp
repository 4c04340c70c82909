#include "kernels/product.h"

#include <algorithm>
#include <array>

#include "base/bytes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/product.cpp"
#include <hwy/foreach_target.h>  // Compiles the next block once per instruction set.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace covey::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using Tag = hn::CappedTag<T, kCacheLine / sizeof(T)>;

// Debian 12's Highway has no StoreN.
template <class V, class T>
HWY_INLINE void store_first(V vector, T* to, std::size_t count) {
  thread_local std::array<T, kCacheLine / sizeof(T)> lanes;  // On the stack, GCC's AddressSanitizer misaligns it.
  hn::StoreU(vector, Tag<T>(), lanes.data());
  std::copy_n(lanes.data(), std::min(count, hn::Lanes(Tag<T>())), to);
}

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
        if (rest < 2 * lanes) {
          std::fill(std::copy_n(from + row * columns, rest, to), to + 2 * lanes, T{});
          continue;
        }
        hn::Store(hn::LoadU(tag, from + row * columns), tag, to);
        hn::Store(hn::LoadU(tag, from + row * columns + lanes), tag, to + lanes);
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
  // The sums are named one by one, since some instruction sets have no arrays of vectors.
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
    store_first(first, out + row * stride, columns);
    if (columns > lanes) store_first(second, out + row * stride + lanes, columns - lanes);
  };
  store(0, a0, a1), store(1, b0, b1), store(2, c0, c1), store(3, d0, d1), store(4, e0, e1), store(5, f0, f1);
}

// After a ReLU or dropout, half or more of the left factor is zeros, and leaving them out changes no bit. A *list* then
// takes a strip's place: one row's other values, each with where its row of a panel begins.
template <class T>
struct Listed {
  T value;
  std::uint32_t place;
};
constexpr std::size_t kListDepth = 128;  // Two panels of this depth stay in the L1 cache.

template <class T>
struct Lists {
  std::array<std::array<Listed<T>, kListDepth + 1>, kProductRows> entries;
  std::array<std::uint32_t, kProductRows> lengths;
};

// Makes the lists for the factors' rows from `first_k` on. Each pair of lists is padded to one length.
template <class T>
void make_lists(std::span<const Factors> terms, std::size_t first_k, std::size_t first, std::size_t rows,
                Lists<T>& lists) {
  const std::size_t width = 2 * hn::Lanes(Tag<T>());
  lists.lengths = {};
  for (std::size_t k = 0; const Factors& term : terms) {
    const auto weight = static_cast<T>(term.weight);
    for (std::size_t row = 0; row < term.left.rows; ++row, ++k) {
      if (k < first_k || k >= first_k + kListDepth) continue;
      const T* from = term.left.as<T>().data() + row * term.left.columns + first;
      for (std::size_t i = 0; i < rows; ++i) {
        lists.entries[i][lists.lengths[i]] = {from[i] * weight, static_cast<std::uint32_t>((k - first_k) * width)};
        lists.lengths[i] += from[i] != 0 ? 1 : 0;
      }
    }
  }
  for (std::size_t i = 0; i < round_up(rows, 2); ++i) {
    while (lists.lengths[i] < lists.lengths[i ^ 1U]) lists.entries[i][lists.lengths[i]++] = {};
  }
}

// Computes two rows by two panels of the result.
template <class T>
HWY_INLINE void listed_tile(const Listed<T>* upper, const Listed<T>* lower, std::size_t length, const T* panel,
                            const T* next_panel, bool adds, T* upper_out, T* lower_out) {
  const Tag<T> tag;
  const std::size_t lanes = hn::Lanes(tag);
  const auto start = [&](const T* out, std::size_t vector)
                         HWY_ATTR { return adds ? hn::LoadU(tag, out + vector * lanes) : hn::Zero(tag); };
  auto a0 = start(upper_out, 0), a1 = start(upper_out, 1), a2 = start(upper_out, 2), a3 = start(upper_out, 3);
  auto b0 = start(lower_out, 0), b1 = start(lower_out, 1), b2 = start(lower_out, 2), b3 = start(lower_out, 3);
  const auto add = [&](const Listed<T>& entry, auto& s0, auto& s1, auto& s2, auto& s3) HWY_ATTR {
    const auto value = hn::Set(tag, entry.value);
    s0 = hn::MulAdd(value, hn::Load(tag, panel + entry.place), s0);
    s1 = hn::MulAdd(value, hn::Load(tag, panel + entry.place + lanes), s1);
    s2 = hn::MulAdd(value, hn::Load(tag, next_panel + entry.place), s2);
    s3 = hn::MulAdd(value, hn::Load(tag, next_panel + entry.place + lanes), s3);
  };
  for (std::size_t at = 0; at < length; ++at) add(upper[at], a0, a1, a2, a3), add(lower[at], b0, b1, b2, b3);
  const auto store = [&](T* out, auto s0, auto s1, auto s2, auto s3) HWY_ATTR {
    hn::StoreU(s0, tag, out), hn::StoreU(s1, tag, out + lanes), hn::StoreU(s2, tag, out + 2 * lanes),
        hn::StoreU(s3, tag, out + 3 * lanes);
  };
  store(upper_out, a0, a1, a2, a3), store(lower_out, b0, b1, b2, b3);
}

// Computes an even number of rows, for all whole pairs of panels. Returns how many columns that is.
template <class T>
std::size_t multiply_listed(std::span<const Factors> terms, const Matrix& panels, std::size_t first_row,
                            const Matrix& out) {
  const std::size_t depth = panels.rows;
  const std::size_t width = 2 * hn::Lanes(Tag<T>());
  const std::size_t columns = out.columns / (2 * width) * (2 * width);
  const auto lists = std::make_unique_for_overwrite<Lists<T>>();
  for (std::size_t k = 0; k < depth; k += kListDepth) {
    make_lists(terms, k, first_row, out.rows, *lists);
    for (std::size_t left = 0; left < columns; left += 2 * width) {
      const T* panel = panels.as<T>().data() + left * depth + k * width;
      for (std::size_t row = 0; row < out.rows; row += 2) {
        T* const to = out.as<T>().data() + row * out.columns + left;
        listed_tile(lists->entries[row].data(), lists->entries[row + 1].data(), lists->lengths[row], panel,
                    panel + width * depth, k > 0, to, to + out.columns);
      }
    }
  }
  return columns;
}

template <class T, bool kFused>
void multiply_as(std::span<const Factors> terms, const Matrix& panels, bool skips_zeros, std::size_t first_row,
                 const Matrix& out) {
  const std::size_t depth = panels.rows;
  const std::size_t width = 2 * hn::Lanes(Tag<T>());
  const Matrix room = Matrix::allocate(kProductRows, depth, out.dtype);
  T* const strips = room.as<T>().data();
  for (std::size_t first = 0; first < out.rows; first += kProductRows) {
    const std::size_t rows = std::min(kProductRows, out.rows - first);
    const bool listed = kFused && skips_zeros && rows % 2 == 0;
    const std::size_t done = listed ? multiply_listed<T>(terms, panels, first_row + first, out.slice(first, rows)) : 0;
    if (done < out.columns) pack_strips(terms, first_row + first, rows, depth, strips);
    for (std::size_t left = done; left < out.columns; left += width) {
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

void multiply(std::span<const Factors> terms, const Matrix& panels, bool fused, bool skips_zeros, std::size_t first_row,
              const Matrix& out) {
  if (out.dtype == DType::float64) {
    return (fused ? multiply_as<double, true> : multiply_as<double, false>)(terms, panels, skips_zeros, first_row, out);
  }
  return (fused ? multiply_as<float, true> : multiply_as<float, false>)(terms, panels, skips_zeros, first_row, out);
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

double relative_work(const Matrix& left) {
  constexpr std::size_t kSamples = 1024;
  constexpr double kCostOfLists = 1.45;
  std::size_t others = 0;
  for (std::size_t sample = 0; sample < kSamples && left.count() > 0; ++sample) {
    const std::size_t at = mix(kSamples, sample) % left.count();
    others += (left.dtype == DType::float64 ? left.as<double>()[at] : left.as<float>()[at]) != 0 ? 1 : 0;
  }
  return std::clamp(kCostOfLists * static_cast<double>(others) / kSamples, 0.2, 1.0);
}

Product::Product(std::vector<Factors> terms, std::size_t columns, DType dtype, bool fused)
    : terms_(std::move(terms)), fused_(fused), by_number_(terms_.empty() || !is_float(terms_[0].left.dtype)) {
  if (by_number_) return;
  std::size_t depth = 0;
  double work = 0;
  for (const Factors& term : terms_) {
    depth += term.right.rows;
    work += static_cast<double>(term.left.rows) * relative_work(term.left);
  }
  skips_zeros_ = work < 0.95 * static_cast<double>(depth);
  panels_ = Matrix::allocate(depth, round_up(columns, 2 * kCacheLine / size_of(dtype)), dtype);
  HWY_DYNAMIC_DISPATCH(pack_panels)(terms_, columns, panels_);
}

void Product::compute(std::size_t first_row, const Matrix& out) const {
  if (by_number_) return HWY_DYNAMIC_DISPATCH(scatter)(terms_, first_row, out);
  HWY_DYNAMIC_DISPATCH(multiply)(terms_, panels_, fused_, skips_zeros_, first_row, out);
}

Matrix noise(std::size_t rows, std::size_t columns, DType dtype, std::uint64_t seed) {
  Matrix matrix = Matrix::allocate(rows, columns, dtype);
  for (std::size_t place = 0; place < matrix.count(); ++place) {
    const float value = static_cast<float>(mix(seed, place) % 2001) / 1000 - 1;
    dtype == DType::float64 ? void(matrix.as<double>()[place] = value) : void(matrix.as<float>()[place] = value);
  }
  return matrix;
}

void use_baseline_instructions() { hwy::DisableTargets(~HWY_STATIC_TARGET); }

}  // namespace covey::kernels
#endif
