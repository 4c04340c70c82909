#include "kernels/update.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/elements.h"
#include "kernels/reduce.h"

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

template <class T>
HWY_INLINE hn::Vec<Tag<T>> load(const std::byte* values, std::size_t i) {
  return hn::Load(Tag<T>(), reinterpret_cast<const T*>(values) + i);
}

template <class V>
HWY_INLINE V store(V vector, std::byte* values, std::size_t i) {
  hn::Store(vector, hn::DFromV<V>(), reinterpret_cast<hn::TFromV<V>*>(values) + i);
  return vector;
}

// Several workers may apply the same update, so it uses nothing whose bits depend on the machine: no FMA, and no pow().
template <class V>
HWY_INLINE V add_product(V left, V right, V to) {
  return hn::Add(to, hn::Mul(left, right));
}

template <class V>
HWY_INLINE V subtract_product(V left, V right, V from) {
  return hn::Sub(from, hn::Mul(left, right));
}

double power(double base, std::int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 == 1 ? base : 1;
  return result;
}

// values = keep * values + add
template <class T, class V>
HWY_INLINE V decay_and_add(std::byte* values, std::size_t i, T keep, V add) {
  return store(add_product(load<T>(values, i), splat(keep), add), values, i);
}

// The loop that all rules share. `next(gradient, weight, index)` gives the new weight.
template <class T, class Next>
HWY_INLINE void fused_pass(const Rule& rule, const Gradient& gradient, const Weights& weights, Next next) {
  const double scale = rule.maximize ? -gradient.scale : gradient.scale;
  const auto decay = static_cast<T>(rule.kind == Rule::Kind::adamw ? 0 : rule.weight_decay);
  const auto terms = gradient.terms;
  const auto replicas = weights.replicas;
  std::byte* const own = weights.own;
  for (std::size_t i = 0, count = gradient.count; i < count; i += hn::Lanes(Tag<T>())) {
    const auto weight = load<T>(own, i);
    auto sum = hn::Zero(Tag<T>());
    for (const Term& term : terms) {
      sum = add_product(load<T>(term.values, i), splat(static_cast<T>(term.weight * scale)), sum);
    }
    if (decay != 0) sum = add_product(weight, splat(decay), sum);
    const auto updated = store(next(sum, weight, i), own, i);
    // Streaming spares the read that an ordinary store to another worker's memory would need first.
    for (std::byte* replica : replicas) hn::Stream(updated, Tag<T>(), reinterpret_cast<T*>(replica) + i);
  }
  hwy::FlushStream();
}

template <class T>
void sgd(const Rule& rule, const Gradient& gradient, const Weights& weights) {
  const bool first = weights.step == 1;
  const auto lr = static_cast<T>(rule.lr);
  const auto momentum = static_cast<T>(rule.momentum);
  const auto take = static_cast<T>(first ? 1 : 1 - rule.dampening);
  const bool nesterov = rule.nesterov;
  std::byte* const velocity = weights.state[0];
  fused_pass<T>(rule, gradient, weights, [=](auto g, auto weight, std::size_t i) HWY_ATTR {
    if (momentum != 0) {
      const auto moving = decay_and_add(velocity, i, momentum, hn::Mul(g, splat(take)));
      g = nesterov ? add_product(moving, splat(momentum), g) : moving;
    }
    return subtract_product(g, splat(lr), weight);
  });
}

template <class T>
void adam(const Rule& rule, const Gradient& gradient, const Weights& weights) {
  const double correction = std::sqrt(1 - power(rule.beta2, weights.step));
  const auto rate = static_cast<T>(rule.lr * correction / (1 - power(rule.beta1, weights.step)));
  const auto eps = static_cast<T>(rule.eps * correction);
  const auto shrink = static_cast<T>(rule.kind == Rule::Kind::adamw ? 1 - rule.lr * rule.weight_decay : 1);
  const auto beta1 = static_cast<T>(rule.beta1);
  const auto beta2 = static_cast<T>(rule.beta2);
  const auto take1 = static_cast<T>(1 - rule.beta1);
  const auto take2 = static_cast<T>(1 - rule.beta2);
  const bool amsgrad = rule.amsgrad;
  const auto state = weights.state;
  fused_pass<T>(rule, gradient, weights, [=](auto g, auto weight, std::size_t i) HWY_ATTR {
    const auto mean = decay_and_add(state[0], i, beta1, hn::Mul(g, splat(take1)));
    auto square = decay_and_add(state[1], i, beta2, hn::Mul(hn::Mul(g, splat(take2)), g));
    if (amsgrad) square = store(hn::Max(square, load<T>(state[2], i)), state[2], i);
    const auto direction = hn::Div(mean, hn::Add(hn::Sqrt(square), splat(eps)));
    return subtract_product(direction, splat(rate), hn::Mul(weight, splat(shrink)));
  });
}

template <class T>
void adagrad(const Rule& rule, const Gradient& gradient, const Weights& weights) {
  const auto rate = static_cast<T>(rule.lr / (1 + static_cast<double>(weights.step - 1) * rule.lr_decay));
  const auto initial = static_cast<T>(weights.step == 1 ? rule.initial_accumulator_value : 0);
  const auto eps = static_cast<T>(rule.eps);
  std::byte* const squares = weights.state[0];
  fused_pass<T>(rule, gradient, weights, [=](auto g, auto weight, std::size_t i) HWY_ATTR {
    const auto sum = decay_and_add(squares, i, T{1}, add_product(g, g, splat(initial)));
    return subtract_product(hn::Div(g, hn::Add(hn::Sqrt(sum), splat(eps))), splat(rate), weight);
  });
}

template <class T>
void rmsprop(const Rule& rule, const Gradient& gradient, const Weights& weights) {
  const auto lr = static_cast<T>(rule.lr);
  const auto alpha = static_cast<T>(rule.alpha);
  const auto take = static_cast<T>(1 - rule.alpha);
  const auto eps = static_cast<T>(rule.eps);
  const auto momentum = static_cast<T>(rule.momentum);
  const bool centered = rule.centered;
  const auto state = weights.state;
  fused_pass<T>(rule, gradient, weights, [=](auto g, auto weight, std::size_t i) HWY_ATTR {
    auto square = decay_and_add(state[0], i, alpha, hn::Mul(hn::Mul(g, splat(take)), g));
    if (centered) {
      const auto mean = decay_and_add(state[2], i, alpha, hn::Mul(g, splat(take)));
      square = subtract_product(mean, mean, square);
    }
    auto direction = hn::Div(g, hn::Add(hn::Sqrt(square), splat(eps)));
    if (momentum != 0) direction = decay_and_add(state[1], i, momentum, direction);
    return subtract_product(direction, splat(lr), weight);
  });
}

template <class T>
void update_as(const Rule& rule, const Gradient& gradient, const Weights& weights) {
  switch (rule.kind) {
    case Rule::Kind::sgd: return sgd<T>(rule, gradient, weights);
    case Rule::Kind::adam:
    case Rule::Kind::adamw: return adam<T>(rule, gradient, weights);
    case Rule::Kind::adagrad: return adagrad<T>(rule, gradient, weights);
    case Rule::Kind::rmsprop: return rmsprop<T>(rule, gradient, weights);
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
