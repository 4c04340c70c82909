#include "strategy/rule_codec.h"

#include <array>

#include "base/bytes.h"
#include "kernels/rule.h"

namespace covey {
namespace {

constexpr std::array kNumbers = {
    &Rule::lr,    &Rule::weight_decay, &Rule::momentum, &Rule::dampening, &Rule::beta1,
    &Rule::beta2, &Rule::alpha,        &Rule::eps,      &Rule::lr_decay,  &Rule::initial_accumulator_value};
constexpr std::array kFlags = {&Rule::nesterov, &Rule::amsgrad, &Rule::centered, &Rule::maximize};

}  // namespace

std::string encode_rules(std::span<const Rule> rules) {
  Writer writer;
  for (const Rule& rule : rules) {
    writer.put_text(name_of(rule.kind));
    for (const auto number : kNumbers) writer.put(rule.*number);
    for (const auto flag : kFlags) writer.put<std::uint8_t>(rule.*flag);
  }
  return writer.bytes();
}

std::vector<Rule> decode_rules(std::string_view bytes, std::size_t count) {
  Reader reader(bytes);
  std::vector<Rule> rules(count);
  for (Rule& rule : rules) {
    rule.kind = parse_rule_kind(reader.get_text());
    for (const auto number : kNumbers) rule.*number = reader.get<double>();
    for (const auto flag : kFlags) rule.*flag = reader.get<std::uint8_t>() != 0;
    validate(rule);
  }
  return rules;
}

}  // namespace covey
