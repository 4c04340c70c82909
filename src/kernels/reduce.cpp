#include "kernels/reduce.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>

#include "base/elements.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reduce.cpp"
#include <hwy/foreach_target.h>  // Compiles the next block once per instruction set.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace covey::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Without F16C, Highway's float16 conversions lose infinities and NaNs; the compiler's do not.
constexpr bool kNativeFloat16 = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;
#if HWY_ARCH_ARM
using Float16 = __fp16;  // GCC 12 knows the other name only on x86.
#else
using Float16 = _Float16;
#endif

void copy_any(void* to, const void* from, std::size_t bytes) {
  constexpr std::size_t kAhead = kKiB;
  const hn::CappedTag<std::uint8_t, kCacheLine> tag;
  auto* target = static_cast<std::uint8_t*>(to);
  const auto* source = static_cast<const std::uint8_t*>(from);
  std::size_t at = 0;
  for (; at + kCacheLine <= bytes; at += kCacheLine) {
    if (at + kAhead < bytes) {
      __builtin_prefetch(source + at + kAhead);
      __builtin_prefetch(target + at + kAhead, 1);
    }
    for (std::size_t i = at; i < at + kCacheLine; i += hn::Lanes(tag))
      hn::StoreU(hn::LoadU(tag, source + i), tag, target + i);
  }
  if (at < bytes) std::memcpy(target + at, source + at, bytes - at);
}

// Calls body(tag, index) over whole vectors, then over the last elements one at a time.
template <class T, class Body>
HWY_INLINE void for_lanes(std::size_t count, Body body) {
  const hn::ScalableTag<T> wide;
  const std::size_t lanes = hn::Lanes(wide);
  std::size_t i = 0;
  for (; i + lanes <= count; i += lanes) body(wide, i);
  for (; i < count; ++i) body(hn::CappedTag<T, 1>(), i);
}

template <Op kOp, class V>
HWY_INLINE V apply(V a, V b) {
  if constexpr (kOp == Op::sum) {
    return hn::Add(a, b);
  } else if constexpr (hwy::IsFloat<hn::TFromV<V>>()) {
    // The hardware returns its second operand for a NaN and for zeros of both signs; ranks need one answer.
    const V picked = kOp == Op::min ? hn::Min(a, b) : hn::Max(a, b);
    const V tied = kOp == Op::min ? hn::Or(a, b) : hn::And(a, b);
    const auto unordered = hn::Or(hn::IsNaN(a), hn::IsNaN(b));
    return hn::IfThenElse(unordered, hn::Or(a, b), hn::IfThenElse(hn::Eq(a, b), tied, picked));
  } else {
    return kOp == Op::min ? hn::Min(a, b) : hn::Max(a, b);
  }
}

template <Op kOp, class T>
void reduce_as(T* HWY_RESTRICT into, const T* HWY_RESTRICT from, std::size_t count) {
  for_lanes<T>(count, [=](auto tag, std::size_t i) HWY_ATTR {
    hn::StoreU(apply<kOp>(hn::LoadU(tag, into + i), hn::LoadU(tag, from + i)), tag, into + i);
  });
}

void reduce_native(DType dtype, Op op, void* into, const void* from, std::size_t count) {
  visit_native(dtype, [=]<class T>(T) HWY_ATTR {
    auto* target = static_cast<T*>(into);
    const auto* source = static_cast<const T*>(from);
    if (op == Op::min) return reduce_as<Op::min>(target, source, count);
    if (op == Op::max) return reduce_as<Op::max>(target, source, count);
    return reduce_as<Op::sum>(target, source, count);
  });
}

template <class T>
void divide_as(T* values, T divisor, std::size_t count) {
  for_lanes<T>(count, [=](auto tag, std::size_t i) HWY_ATTR {
    hn::StoreU(hn::Div(hn::LoadU(tag, values + i), hn::Set(tag, divisor)), tag, values + i);
  });
}

void divide_native(DType dtype, void* values, double divisor, std::size_t count) {
  if (dtype == DType::float64) return divide_as(static_cast<double*>(values), divisor, count);
  return divide_as(static_cast<float*>(values), static_cast<float>(divisor), count);
}

// Without its sign, a float that is not finite has bits no smaller than those of infinity.
template <class Bits>
bool all_below(const void* values, std::size_t count, Bits infinity) {
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max();
  const hn::ScalableTag<Bits> tag;
  const std::size_t lanes = hn::Lanes(tag);
  const auto* bits = static_cast<const Bits*>(values);
  auto largest = hn::Zero(tag);
  std::size_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    largest = hn::Max(largest, hn::And(hn::LoadU(tag, bits + i), hn::Set(tag, kMagnitude)));
  }
  for (; i < count; ++i) {
    Bits one = 0;
    std::memcpy(&one, bits + i, sizeof one);
    if ((one & kMagnitude) >= infinity) return false;
  }
  return hn::AllTrue(tag, hn::Lt(largest, hn::Set(tag, infinity)));
}

bool all_finite_any(DType dtype, const void* values, std::size_t count) {
  if (dtype == DType::float32) return all_below<std::int32_t>(values, count, 0x7f800000);
  if (dtype == DType::float64) return all_below<std::int64_t>(values, count, 0x7ff0000000000000);
  return all_below<std::int16_t>(values, count, dtype == DType::float16 ? 0x7c00 : 0x7f80);
}

template <class T>
double sum_of_squares_as(const T* values, std::size_t count) {
  constexpr std::size_t kWays = 8;  // Independent sums, which the compiler turns into vector lanes.
  std::array<double, kWays> sums{};
  std::size_t i = 0;
  for (; i + kWays <= count; i += kWays) {
    for (std::size_t way = 0; way < kWays; ++way) sums[way] += static_cast<double>(values[i + way]) * values[i + way];
  }
  double total = 0;
  for (; i < count; ++i) total += static_cast<double>(values[i]) * values[i];
  for (const double sum : sums) total += sum;
  return total;
}

double sum_of_squares_native(DType dtype, const void* values, std::size_t count) {
  if (dtype == DType::float64) return sum_of_squares_as(static_cast<const double*>(values), count);
  return sum_of_squares_as(static_cast<const float*>(values), count);
}

template <class Half>
void widen_as(const Half* from, float* to, std::size_t count) {
  for_lanes<float>(count, [=](auto tag, std::size_t i) HWY_ATTR {
    hn::StoreU(hn::PromoteTo(tag, hn::LoadU(hn::Rebind<Half, decltype(tag)>(), from + i)), tag, to + i);
  });
}

void widen_half(DType dtype, const void* from, float* to, std::size_t count) {
  if (dtype == DType::bfloat16) return widen_as(static_cast<const hwy::bfloat16_t*>(from), to, count);
  if (kNativeFloat16) return widen_as(static_cast<const hwy::float16_t*>(from), to, count);
  std::copy_n(static_cast<const Float16*>(from), count, to);
}

void narrow_half(DType dtype, const float* from, void* to, std::size_t count) {
  if (dtype == DType::float16 && !kNativeFloat16) {
    std::transform(from, from + count, static_cast<Float16*>(to),
                   [](float value) { return static_cast<Float16>(value); });
    return;
  }
  if (dtype == DType::float16) {
    for_lanes<float>(count, [=](auto tag, std::size_t i) HWY_ATTR {
      const hn::Rebind<hwy::float16_t, decltype(tag)> half;
      hn::StoreU(hn::DemoteTo(half, hn::LoadU(tag, from + i)), half, static_cast<hwy::float16_t*>(to) + i);
    });
    return;
  }
  // Rounded by hand, since older Highway releases truncate. The compiler vectorises this loop.
  for (std::size_t i = 0; i < count; ++i) {
    const auto bits = std::bit_cast<std::uint32_t>(from[i]);
    const std::uint32_t rounded = (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
    static_cast<std::uint16_t*>(to)[i] = (bits & 0x7fffffffU) > 0x7f800000U ? 0x7fc0U : rounded;
  }
}

}  // namespace covey::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace covey::kernels {

HWY_EXPORT(copy_any);
HWY_EXPORT(reduce_native);
HWY_EXPORT(divide_native);
HWY_EXPORT(all_finite_any);
HWY_EXPORT(sum_of_squares_native);
HWY_EXPORT(widen_half);
HWY_EXPORT(narrow_half);

namespace {

constexpr std::size_t kTile = 1024;

// Half types compute in float32: calls body(widened values, their position, their number) for each tile.
template <class Body>
void for_widened_tiles(DType dtype, const void* values, std::size_t count, Body body) {
  std::array<float, kTile> tile;
  for (std::size_t first = 0; first < count; first += kTile) {
    const std::size_t length = std::min(kTile, count - first);
    widen(dtype, static_cast<const std::uint16_t*>(values) + first, tile.data(), length);
    body(tile.data(), first, length);
  }
}

}  // namespace

void copy(void* to, const void* from, std::size_t bytes) { HWY_DYNAMIC_DISPATCH(copy_any)(to, from, bytes); }

void reduce(DType dtype, Op op, void* into, const void* from, std::size_t count) {
  if (!is_half(dtype)) return HWY_DYNAMIC_DISPATCH(reduce_native)(dtype, op, into, from, count);
  for_widened_tiles(dtype, into, count, [&](float* tile, std::size_t first, std::size_t length) {
    std::array<float, kTile> other;
    widen(dtype, static_cast<const std::uint16_t*>(from) + first, other.data(), length);
    HWY_DYNAMIC_DISPATCH(reduce_native)(DType::float32, op, tile, other.data(), length);
    narrow(dtype, tile, static_cast<std::uint16_t*>(into) + first, length);
  });
}

void divide(DType dtype, void* values, double divisor, std::size_t count) {
  if (!is_half(dtype)) return HWY_DYNAMIC_DISPATCH(divide_native)(dtype, values, divisor, count);
  for_widened_tiles(dtype, values, count, [&](float* tile, std::size_t first, std::size_t length) {
    HWY_DYNAMIC_DISPATCH(divide_native)(DType::float32, tile, divisor, length);
    narrow(dtype, tile, static_cast<std::uint16_t*>(values) + first, length);
  });
}

bool all_finite(DType dtype, const void* values, std::size_t count) {
  return HWY_DYNAMIC_DISPATCH(all_finite_any)(dtype, values, count);
}

double sum_of_squares(DType dtype, const void* values, std::size_t count) {
  if (!is_half(dtype)) return HWY_DYNAMIC_DISPATCH(sum_of_squares_native)(dtype, values, count);
  double total = 0;
  for_widened_tiles(dtype, values, count, [&](float* tile, std::size_t, std::size_t length) {
    total += HWY_DYNAMIC_DISPATCH(sum_of_squares_native)(DType::float32, tile, length);
  });
  return total;
}

void widen(DType dtype, const void* from, float* to, std::size_t count) {
  HWY_DYNAMIC_DISPATCH(widen_half)(dtype, from, to, count);
}

void narrow(DType dtype, const float* from, void* to, std::size_t count) {
  HWY_DYNAMIC_DISPATCH(narrow_half)(dtype, from, to, count);
}

}  // namespace covey::kernels
#endif
