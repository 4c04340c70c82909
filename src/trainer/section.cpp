#include "trainer/section.h"

#include <cmath>

namespace covey::trainer {
namespace {

std::string show(const toml::node& node) {
  if (!node.is_value()) return node.is_table() ? "a table" : "a list";
  return node.visit([](const auto& value) { return cat(value); });
}

bool from_command_line(const toml::node& node) { return !node.source().path; }

// The key as the table spells it.
std::string spelling(const toml::table& table, std::string_view key) {
  for (const auto& [present, value] : table) {
    if (lower(present.str()) == lower(key)) return std::string(present.str());
  }
  return std::string(key);
}

}  // namespace

Section::Section(const toml::node& node, std::string file, std::string name)
    : node_(&node), file_(std::move(file)), name_(std::move(name)) {}

void Section::allow(const Keys& keys) const {
  if (!node_->is_table()) return;
  for (const auto& [key, value] : *node_->as_table()) {
    if (std::ranges::count(keys, lower(key.str())) == 0)
      refuse(key.str(), "unknown key; ", suggest(key.str(), {keys.begin(), keys.end()}));
    if (find(key.str()) != &value) refuse(key.str(), "given twice, in different letter case");
  }
}

const toml::node* Section::find(std::string_view key) const {
  const toml::table* table = node_->as_table();
  return table == nullptr ? nullptr : table->get(spelling(*table, key));
}

void Section::require(std::string_view key) const {
  if (find(key) == nullptr) refuse(key, "missing");
}

Section Section::section(std::string_view key) const {
  static const toml::table empty;
  const toml::node* node = find(key);
  if (node != nullptr && !node->is_table()) refuse_value(key, cat("a table, as in [", key, "]"));
  return nested(node == nullptr ? empty : *node, std::string(key));
}

bool Section::flag(std::string_view key, bool otherwise) const {
  const toml::node* node = find(key);
  if (node != nullptr && !node->is_boolean()) refuse_value(key, "true or false");
  return node == nullptr ? otherwise : node->as_boolean()->get();
}

std::string Section::text(std::string_view key, const std::string& otherwise) const {
  const toml::node* node = find(key);
  if (node != nullptr && !node->is_string()) refuse_value(key, "text in quotes");
  return node == nullptr ? otherwise : node->as_string()->get();
}

std::filesystem::path Section::path(std::string_view key, const std::filesystem::path& base) const {
  const std::filesystem::path given = text(key);
  if (given.empty()) return {};
  return from_command_line(*find(key)) && std::filesystem::exists(given) ? given : base / given;
}

std::int64_t Section::integer(std::string_view key, std::int64_t otherwise, std::int64_t low, std::int64_t high) const {
  const toml::node* node = find(key);
  if (node == nullptr) return otherwise;
  const auto value = node->is_number() ? node->value<std::int64_t>() : std::nullopt;
  if (!value || *value < low || *value > high) refuse_value(key, cat("a whole number from ", low, " to ", high));
  return *value;
}

double Section::number(std::string_view key, double otherwise, double low, double high) const {
  const toml::node* node = find(key);
  if (node == nullptr) return otherwise;
  const double value = node->value_or(std::nan(""));
  if (std::isnan(value) || value < low || value > high) refuse_value(key, cat("a number from ", low, " to ", high));
  return value;
}

std::vector<const toml::node*> Section::list(std::string_view key) const {
  const toml::node* node = find(key);
  if (node == nullptr) return {};
  if (!node->is_array()) return {node};
  std::vector<const toml::node*> items;
  for (const toml::node& item : *node->as_array()) items.push_back(&item);
  return items;
}

std::vector<double> Section::numbers(std::string_view key) const {
  std::vector<double> values;
  for (const toml::node* item : list(key)) {
    values.push_back(item->value_or(std::nan("")));
    if (!std::isfinite(values.back())) refuse(key, "holds ", show(*item), "; it must hold numbers");
  }
  return values;
}

std::vector<std::string> Section::names(std::string_view key) const {
  std::vector<std::string> values;
  for (const toml::node* item : list(key)) {
    if (!item->is_string() && !item->is_integer()) refuse(key, "holds ", show(*item), "; it must hold names");
    values.push_back(item->is_string() ? item->as_string()->get() : show(*item));
  }
  return values;
}

std::string Section::place(std::string_view key) const {
  const toml::node* value = find(key);
  const auto line = (value != nullptr ? *value : *node_).source().begin.line;
  std::string where = line > 0 ? cat(file_, ":", line) : file_;
  if (value != nullptr && from_command_line(*value)) where = "the command line";
  return cat(where, ": ", name_, name_.empty() || key.empty() ? "" : ".", key);
}

void Section::refuse_value(std::string_view key, const std::string& wanted) const {
  refuse(key, "is ", show(*find(key)), "; it must be ", wanted);
}

toml::table parse_toml(const std::string& text, const std::string& source) {
  // The parser recurses once for each dot of a key, with no limit of its own.
  constexpr std::ptrdiff_t kMaxDots = 4096;
  int number = 0;
  for (const std::string& line : split(text, '\n')) {
    ++number;
    if (std::ranges::count(line, '.') > kMaxDots)
      fail(source, ":", number, ": more than ", kMaxDots, " dots in a line");
  }
  try {
    return toml::parse(text, source);
  } catch (const toml::parse_error& error) {
    const std::size_t line = error.source().begin.line;
    const auto lines = split(text, '\n');
    constexpr std::size_t kQuoted = 100;
    if (text.find('\0') != std::string::npos) fail(source, " is not UTF-8 text; save it as UTF-8");
    fail(source, ":", line, ": ", error.description(),
         line > 0 && line <= lines.size() ? cat("\n  ", trim(lines[line - 1]).substr(0, kQuoted)) : "");
  }
}

void apply_setting(toml::table& root, const std::string& setting) {
  constexpr std::size_t kMaxDepth = 64;
  const auto equals = setting.find('=');
  auto path = split(trim(setting.substr(0, equals)), '.');
  if (equals == std::string::npos || path.size() > kMaxDepth || std::ranges::count(path, "") > 0) {
    fail("--set ", setting, ": it must be KEY=VALUE, as in optimizer.lr=0.01");
  }
  const std::string last = path.back();
  path.pop_back();
  toml::node* parent = &root;
  for (const std::string& step : path) {
    if (toml::table* table = parent->as_table()) {
      parent = &table->emplace<toml::table>(spelling(*table, step)).first->second;
    } else if (toml::array* array = parent->as_array()) {
      parent = array->get(parse_number<std::size_t>(step).value_or(array->size()));
      if (parent == nullptr) fail("--set ", setting, ": '", step, "' must be a position from 0 to ", array->size() - 1);
    }
  }
  toml::table* table = parent->as_table();
  if (table == nullptr) fail("--set ", setting, ": ", join(path, "."), " is not a table");
  const std::string value = setting.substr(equals + 1);
  try {
    const toml::table parsed = parse_toml("value = " + value, "");
    parsed.get("value")->visit([&](const auto& node) { table->insert_or_assign(spelling(*table, last), node); });
  } catch (const Error&) {
    table->insert_or_assign(spelling(*table, last), value);
  }
}

}  // namespace covey::trainer
