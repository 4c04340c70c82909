#pragma once

#include <toml++/toml.h>

#include <filesystem>
#include <span>

#include "base/text.h"

namespace covey::trainer {

/// One table of a job file. Keys match in any letter case, and every refusal names the file, the line and the key.
class Section {
 public:
  using Keys = std::vector<std::string_view>;

  /// `file` is for messages; `name` is the path to this table, empty for the top.
  Section(const toml::node& node, std::string file, std::string name);

  /// Refuses any other key.
  void allow(const Keys& keys) const;
  [[nodiscard]] const toml::node* find(std::string_view key) const;
  void require(std::string_view key) const;
  /// Empty if it is absent.
  [[nodiscard]] Section section(std::string_view key) const;
  [[nodiscard]] Section nested(const toml::node& node, std::string name) const {
    return {node, file_, std::move(name)};
  }

  [[nodiscard]] bool flag(std::string_view key, bool otherwise) const;
  [[nodiscard]] std::string text(std::string_view key, const std::string& otherwise = "") const;
  /// From the job file's folder; or from the current one, if the command line gave it.
  [[nodiscard]] std::filesystem::path path(std::string_view key, const std::filesystem::path& base) const;
  [[nodiscard]] std::int64_t integer(std::string_view key, std::int64_t otherwise, std::int64_t low,
                                     std::int64_t high) const;
  [[nodiscard]] double number(std::string_view key, double otherwise, double low = 0, double high = 1e30) const;
  /// These take one value in place of a list of one.
  [[nodiscard]] std::vector<double> numbers(std::string_view key) const;
  [[nodiscard]] std::vector<std::string> names(std::string_view key) const;

  /// Returns `parse(text)`, and gives its error this key's place.
  template <class Parse>
  auto parsed(std::string_view key, const std::string& otherwise, Parse parse) const {
    const std::string value = text(key, otherwise);
    try {
      return parse(value);
    } catch (const Error& error) {
      refuse(key, error.what());
    }
  }
  template <class Enum>
  [[nodiscard]] Enum choice(std::string_view key, const Keys& names) const {
    return parsed(key, std::string(names[0]), [&](auto& name) { return parse_choice<Enum>(key, name, names); });
  }

  /// "job.toml:12: optimizer.lr"; with an empty key, the place of the table itself.
  [[nodiscard]] std::string place(std::string_view key) const;
  template <class... Parts>
  [[noreturn]] void refuse(std::string_view key, const Parts&... parts) const {
    fail(place(key), ": ", parts...);
  }
  [[nodiscard]] const toml::node& node() const { return *node_; }

 private:
  [[nodiscard]] std::vector<const toml::node*> list(std::string_view key) const;
  [[noreturn]] void refuse_value(std::string_view key, const std::string& wanted) const;

  const toml::node* node_;
  std::string file_;
  std::string name_;
};

/// `source` names the text in errors.
toml::table parse_toml(const std::string& text, const std::string& source);

/// Applies "KEY=VALUE", where KEY is a dotted path and VALUE is TOML or else plain text.
void apply_setting(toml::table& root, const std::string& setting);

}  // namespace covey::trainer
