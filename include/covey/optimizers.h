#pragma once

#include <cstdint>
#include <string_view>

namespace covey {

/// An update rule with its settings. Names, defaults and arithmetic are those of torch.optim.
struct Rule {
  enum class Kind : std::uint8_t { none, sgd, adam, adamw, adagrad, rmsprop };

  Kind kind = Kind::none;  ///< `none` leaves the parameter alone.
  double lr = 0;
  double weight_decay = 0;
  double momentum = 0;
  double dampening = 0;
  double beta1 = 0;
  double beta2 = 0;
  double alpha = 0;
  double eps = 0;
  double lr_decay = 0;
  double initial_accumulator_value = 0;
  bool nesterov = false;
  bool amsgrad = false;
  bool centered = false;
  bool maximize = false;

  bool operator==(const Rule&) const = default;
};

std::string_view name_of(Rule::Kind kind);
Rule::Kind parse_rule_kind(std::string_view name);

struct SGD {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;

  operator Rule() const {
    return {.kind = Rule::Kind::sgd,
            .lr = lr,
            .weight_decay = weight_decay,
            .momentum = momentum,
            .dampening = dampening,
            .nesterov = nesterov};
  }
};

template <Rule::Kind kKind>
struct AdamFamily {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = kKind == Rule::Kind::adamw ? 1e-2 : 0;
  bool amsgrad = false;

  operator Rule() const {
    return {.kind = kKind,
            .lr = lr,
            .weight_decay = weight_decay,
            .beta1 = beta1,
            .beta2 = beta2,
            .eps = eps,
            .amsgrad = amsgrad};
  }
};

using Adam = AdamFamily<Rule::Kind::adam>;
using AdamW = AdamFamily<Rule::Kind::adamw>;

struct Adagrad {
  double lr = 1e-2;
  double lr_decay = 0;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;

  operator Rule() const {
    return {.kind = Rule::Kind::adagrad,
            .lr = lr,
            .weight_decay = weight_decay,
            .eps = eps,
            .lr_decay = lr_decay,
            .initial_accumulator_value = initial_accumulator_value};
  }
};

struct RMSprop {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;

  operator Rule() const {
    return {.kind = Rule::Kind::rmsprop,
            .lr = lr,
            .weight_decay = weight_decay,
            .momentum = momentum,
            .alpha = alpha,
            .eps = eps,
            .centered = centered};
  }
};

/// A factor on every learning rate, as a function of the number of steps taken.
struct Schedule {
  enum class Kind : std::uint8_t { constant, cosine, linear, step };

  Kind kind = Kind::constant;
  std::int64_t total_steps = 0;   ///< The step at which `cosine` and `linear` reach `final_factor`.
  std::int64_t warmup_steps = 0;  ///< The factor first rises linearly to 1 over this many steps.
  double final_factor = 0;
  std::int64_t step_size = 1;  ///< `step` multiplies the factor by `gamma` once in this many steps.
  double gamma = 0.1;

  double operator()(std::int64_t steps_taken) const;
};

}  // namespace covey
