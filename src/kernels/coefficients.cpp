#include "kernels/coefficients.h"

#include <cmath>

namespace covey::kernels {
namespace {

// It replaces pow(), whose bits depend on the machine.
constexpr double power(double base, std::int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 == 1 ? base : 1;
  return result;
}

}  // namespace

template <class T>
Coefficients<T> coefficients_of(const Rule& rule, std::int64_t step) {
  Coefficients<T> result{.kind = rule.kind, .nesterov = rule.nesterov};
  const auto names = state_names(rule);
  for (std::size_t slot = 0; slot < kStateSlots; ++slot) result.uses[slot] = !names[slot].empty();
  result.decay = static_cast<T>(rule.weight_decay);
  result.rate = static_cast<T>(rule.lr);
  result.eps = static_cast<T>(rule.eps);
  if (rule.kind == Rule::Kind::sgd) {
    result.keep1 = static_cast<T>(rule.momentum);
    result.take1 = static_cast<T>(step == 1 ? 1 : 1 - rule.dampening);
  } else if (rule.kind == Rule::Kind::adagrad) {
    result.rate = static_cast<T>(rule.lr / (1 + static_cast<double>(step - 1) * rule.lr_decay));
    result.initial = static_cast<T>(step == 1 ? rule.initial_accumulator_value : 0);
  } else if (rule.kind == Rule::Kind::rmsprop) {
    result.keep1 = static_cast<T>(rule.alpha);
    result.take1 = static_cast<T>(1 - rule.alpha);
    result.keep2 = static_cast<T>(rule.momentum);
  } else {
    const double correction = std::sqrt(1 - power(rule.beta2, step));
    result.rate = static_cast<T>(rule.lr * correction / (1 - power(rule.beta1, step)));
    result.eps = static_cast<T>(rule.eps * correction);
    result.keep1 = static_cast<T>(rule.beta1);
    result.take1 = static_cast<T>(1 - rule.beta1);
    result.keep2 = static_cast<T>(rule.beta2);
    result.take2 = static_cast<T>(1 - rule.beta2);
  }
  if (rule.kind == Rule::Kind::adamw) {
    result.decay = 0;
    result.shrink = static_cast<T>(1 - rule.lr * rule.weight_decay);
  }
  return result;
}

template Coefficients<float> coefficients_of(const Rule&, std::int64_t);
template Coefficients<double> coefficients_of(const Rule&, std::int64_t);

}  // namespace covey::kernels
