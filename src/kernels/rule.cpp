#include "kernels/rule.h"

#include <cmath>
#include <numbers>

#include "base/text.h"

namespace covey {
namespace {

constexpr std::array<std::string_view, 6> kKindNames = {"none", "sgd", "adam", "adamw", "adagrad", "rmsprop"};

std::string_view name_if(bool used, std::string_view name) { return used ? name : std::string_view(); }

}  // namespace

std::string_view name_of(Rule::Kind kind) { return kKindNames.at(static_cast<std::size_t>(kind)); }
Rule::Kind parse_rule_kind(std::string_view name) { return parse_choice<Rule::Kind>("optimizer", name, kKindNames); }

std::array<std::string_view, kStateSlots> state_names(const Rule& rule) {
  switch (rule.kind) {
    case Rule::Kind::sgd: return {name_if(rule.momentum != 0, "momentum_buffer")};
    case Rule::Kind::adam:
    case Rule::Kind::adamw: return {"exp_avg", "exp_avg_sq", name_if(rule.amsgrad, "max_exp_avg_sq")};
    case Rule::Kind::adagrad: return {"sum"};
    case Rule::Kind::rmsprop:
      return {"square_avg", name_if(rule.momentum != 0, "momentum_buffer"), name_if(rule.centered, "grad_avg")};
    case Rule::Kind::none: break;
  }
  return {};
}

void validate(const Rule& rule) {
  for (const auto& [name, field] : kRuleNumbers) {
    const double value = rule.*field;
    if (!std::isfinite(value) || (value < 0 && field != &Rule::dampening))
      fail(name, " is ", value, "; it must be 0 or more");
  }
  if (rule.beta1 >= 1 || rule.beta2 >= 1) {
    fail("beta1 and beta2 are ", rule.beta1, " and ", rule.beta2, "; both must be below 1");
  }
  if (rule.nesterov && (rule.momentum == 0 || rule.dampening != 0)) {
    fail("nesterov needs a momentum above 0 and no dampening");
  }
}

double Schedule::operator()(std::int64_t steps_taken) const {
  if (steps_taken < warmup_steps) return static_cast<double>(steps_taken + 1) / static_cast<double>(warmup_steps);
  const std::int64_t steps = steps_taken - warmup_steps;
  if (kind == Kind::constant) return 1;
  if (kind == Kind::step) {
    if (step_size < 1) fail("the schedule's step_size is ", step_size, "; it must be 1 or more");
    const std::int64_t drops = steps / step_size;
    return std::pow(gamma, drops);
  }
  if (total_steps <= warmup_steps) fail("the schedule's total_steps must be more than its warmup_steps");
  const double progress = std::min(1.0, static_cast<double>(steps) / static_cast<double>(total_steps - warmup_steps));
  const double height = kind == Kind::linear ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2;
  return final_factor + (1 - final_factor) * height;
}

}  // namespace covey
