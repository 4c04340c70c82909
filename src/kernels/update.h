#pragma once

#include <array>
#include <span>

#include "covey/buffer.h"
#include "kernels/rule.h"

/// An owner runs this fused update on a slice. Pointers are aligned to cache lines, and lengths are whole lines.
namespace covey::kernels {

struct Term {
  const std::byte* values;
  double weight;
};

/// The workers' gradients for one run of elements: their weighted sum, or their min or max, times `scale`.
struct Gradient {
  DType dtype = DType::float32;
  std::size_t count = 0;
  Op op = Op::sum;
  std::span<const Term> terms;  ///< There must be at least one.
  double scale = 1;
};

struct Weights {
  std::byte* own = nullptr;
  std::span<std::byte* const> replicas;         ///< Other workers' copies, which get the same new bits.
  std::array<std::byte*, kStateSlots> state{};  ///< Its type is state_dtype().
  std::int64_t step = 1;                        ///< The number of this update, counted from 1.
};

/// Half-precision weights keep their state in float32.
constexpr DType state_dtype(DType dtype) { return dtype == DType::float64 ? DType::float64 : DType::float32; }

/// Combines the gradient, applies the rule and publishes the new weights, reading and writing each byte once.
void update(const Rule& rule, const Gradient& gradient, const Weights& weights);

/// Writes the combined gradient to every target. A target may be one of the terms.
void combine(const Gradient& gradient, std::span<std::byte* const> targets);

double squared_norm(const Gradient& gradient);

}  // namespace covey::kernels
