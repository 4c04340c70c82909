#include "kernels/rule_codec.h"

#include "base/bytes.h"
#include "kernels/rule.h"

namespace covey {

std::string encode_rules(std::span<const Rule> rules) {
  Writer writer;
  for (const Rule& rule : rules) {
    writer.put_text(name_of(rule.kind));
    for (const auto& [name, number] : kRuleNumbers) writer.put(rule.*number);
    for (const auto& [name, flag] : kRuleFlags) writer.put<std::uint8_t>(rule.*flag);
  }
  return writer.bytes();
}

std::vector<Rule> decode_rules(std::string_view bytes, std::size_t count) {
  Reader reader(bytes);
  std::vector<Rule> rules(count);
  for (Rule& rule : rules) {
    rule.kind = parse_rule_kind(reader.get_text());
    for (const auto& [name, number] : kRuleNumbers) rule.*number = reader.get<double>();
    for (const auto& [name, flag] : kRuleFlags) rule.*flag = reader.get<std::uint8_t>() != 0;
    validate(rule);
  }
  return rules;
}

}  // namespace covey
