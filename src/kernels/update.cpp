#include "kernels/update.h"

#include <algorithm>
#include <cstring>

#include "base/elements.h"
#include "kernels/coefficients.h"
#include "kernels/reduce.h"

#define COVEY_LANES HWY_INLINE

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/update.cpp"
#include <hwy/foreach_target.h>  // Compiles the next block once per instruction set.

#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace covey::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using Tag = hn::CappedTag<T, kCacheLine / sizeof(T)>;

template <class T>
HWY_INLINE hn::Vec<Tag<T>> splat(T value) {
  return hn::Set(Tag<T>(), value);
}

// It prefetches, since a pass reads more streams at once than the CPU's own prefetcher follows well.
template <class T>
HWY_INLINE hn::Vec<Tag<T>> load(const std::byte* values, std::size_t i) {
  constexpr std::size_t kAhead = 16 * kCacheLine;
  hwy::Prefetch(values + i * sizeof(T) + kAhead);
  return hn::Load(Tag<T>(), reinterpret_cast<const T*>(values) + i);
}

template <class V>
HWY_INLINE V store(V vector, std::byte* values, std::size_t i) {
  hn::Store(vector, hn::DFromV<V>(), reinterpret_cast<hn::TFromV<V>*>(values) + i);
  return vector;
}

#include "kernels/arithmetic.inc"

template <Rule::Kind kKind, class T>
void fused_pass(const Rule& rule, const Gradient& gradient, const Weights& weights) {
  const double scale = rule.maximize ? -gradient.scale : gradient.scale;
  const Coefficients<T> with = coefficients_of<T>(rule, weights.step);
  const auto terms = gradient.terms;
  const auto replicas = weights.replicas;
  const auto state = weights.state;
  std::byte* const own = weights.own;
  const auto zero = hn::Zero(Tag<T>());
  for (std::size_t i = 0, count = gradient.count; i < count; i += hn::Lanes(Tag<T>())) {
    const auto weight = load<T>(own, i);
    auto first = uses<kKind>(with, 0) ? load<T>(state[0], i) : zero;
    auto second = uses<kKind>(with, 1) ? load<T>(state[1], i) : zero;
    auto third = uses<kKind>(with, 2) ? load<T>(state[2], i) : zero;
    auto sum = zero;
    for (const Term& term : terms) {
      sum = add_product(load<T>(term.values, i), splat(static_cast<T>(term.weight * scale)), sum);
    }
    const auto updated = store(next_weight<kKind>(with, sum, weight, first, second, third), own, i);
    if (uses<kKind>(with, 0)) store(first, state[0], i);
    if (uses<kKind>(with, 1)) store(second, state[1], i);
    if (uses<kKind>(with, 2)) store(third, state[2], i);
    // Streaming spares the read that an ordinary store to another worker's memory would need first.
    for (std::byte* replica : replicas) hn::Stream(updated, Tag<T>(), reinterpret_cast<T*>(replica) + i);
  }
  hwy::FlushStream();
}

template <class T>
void update_as(const Rule& rule, const Gradient& gradient, const Weights& weights) {
  switch (rule.kind) {
    case Rule::Kind::sgd: return fused_pass<Rule::Kind::sgd, T>(rule, gradient, weights);
    case Rule::Kind::adam:
    case Rule::Kind::adamw: return fused_pass<Rule::Kind::adam, T>(rule, gradient, weights);
    case Rule::Kind::adagrad: return fused_pass<Rule::Kind::adagrad, T>(rule, gradient, weights);
    case Rule::Kind::rmsprop: return fused_pass<Rule::Kind::rmsprop, T>(rule, gradient, weights);
    case Rule::Kind::none: return;
  }
}

void update_native(const Rule& rule, const Gradient& gradient, const Weights& weights) {
  if (gradient.dtype == DType::float64) return update_as<double>(rule, gradient, weights);
  return update_as<float>(rule, gradient, weights);
}

template <class T>
void add_scaled_as(std::byte* sum, const std::byte* values, T weight, std::size_t count) {
  for (std::size_t i = 0; i < count; i += hn::Lanes(Tag<T>())) {
    store(add_product(load<T>(values, i), splat(weight), load<T>(sum, i)), sum, i);
  }
}

void add_scaled(DType dtype, std::byte* sum, const std::byte* values, double weight, std::size_t count) {
  if (dtype == DType::float64) return add_scaled_as(sum, values, weight, count);
  return add_scaled_as(sum, values, static_cast<float>(weight), count);
}

}  // namespace covey::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace covey::kernels {

HWY_EXPORT(update_native);
HWY_EXPORT(add_scaled);

namespace {

constexpr std::size_t kTile = 1024;

struct Tile {
  alignas(kCacheLine) std::array<std::byte, kTile * sizeof(double)> storage;
  std::byte* bytes() { return storage.data(); }
  float* floats() { return reinterpret_cast<float*>(storage.data()); }
};

// Calls body(tile, its position, its length) with the combined gradient in the state's type, small enough for L1.
template <class Body>
void for_combined_tiles(const Gradient& gradient, Body body) {
  const DType wide = state_dtype(gradient.dtype);
  Tile result;
  Tile widened;
  Tile extreme;
  for (std::size_t first = 0; first < gradient.count; first += kTile) {
    const std::size_t length = std::min(kTile, gradient.count - first);
    std::memset(result.bytes(), 0, length * size_of(wide));
    for (const Term& term : gradient.terms) {
      const std::byte* values = term.values + first * size_of(gradient.dtype);
      if (is_half(gradient.dtype)) {
        widen(gradient.dtype, values, widened.floats(), length);
        values = widened.bytes();
      }
      if (gradient.op == Op::sum) {
        HWY_DYNAMIC_DISPATCH(add_scaled)(wide, result.bytes(), values, term.weight * gradient.scale, length);
      } else if (&term == gradient.terms.data()) {
        std::memcpy(extreme.bytes(), values, length * size_of(wide));
      } else {
        reduce(wide, gradient.op, extreme.bytes(), values, length);
      }
    }
    if (gradient.op != Op::sum) {
      HWY_DYNAMIC_DISPATCH(add_scaled)(wide, result.bytes(), extreme.bytes(), gradient.scale, length);
    }
    body(result, first, length);
  }
}

}  // namespace

void update(const Rule& rule, const Gradient& gradient, const Weights& weights) {
  const DType dtype = gradient.dtype;
  if (gradient.op == Op::sum && !is_half(dtype)) return HWY_DYNAMIC_DISPATCH(update_native)(rule, gradient, weights);

  const DType wide = state_dtype(dtype);
  Tile widened;
  for_combined_tiles(gradient, [&](Tile& tile, std::size_t first, std::size_t length) {
    const std::size_t offset = first * size_of(dtype);
    const std::array terms = {Term{tile.bytes(), 1}};
    Weights part{.own = is_half(dtype) ? widened.bytes() : weights.own + offset, .step = weights.step};
    for (std::size_t slot = 0; slot < kStateSlots; ++slot) {
      if (weights.state[slot] != nullptr) part.state[slot] = weights.state[slot] + first * size_of(wide);
    }
    if (is_half(dtype)) widen(dtype, weights.own + offset, widened.floats(), length);
    HWY_DYNAMIC_DISPATCH(update_native)(rule, {.dtype = wide, .count = length, .terms = terms}, part);
    if (is_half(dtype)) narrow(dtype, widened.floats(), weights.own + offset, length);
    for (std::byte* replica : weights.replicas) {
      kernels::copy(replica + offset, weights.own + offset, length * size_of(dtype));
    }
  });
}

void combine(const Gradient& gradient, std::span<std::byte* const> targets) {
  const std::size_t width = size_of(gradient.dtype);
  for_combined_tiles(gradient, [&](Tile& tile, std::size_t first, std::size_t length) {
    for (std::byte* target : targets) {
      if (is_half(gradient.dtype)) {
        narrow(gradient.dtype, tile.floats(), target + first * width, length);
      } else {
        kernels::copy(target + first * width, tile.bytes(), length * width);
      }
    }
  });
}

double squared_norm(const Gradient& gradient) {
  double total = 0;
  for_combined_tiles(gradient, [&](Tile& tile, std::size_t, std::size_t length) {
    total += sum_of_squares(state_dtype(gradient.dtype), tile.bytes(), length);
  });
  return total;
}

}  // namespace covey::kernels
#endif
