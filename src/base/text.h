#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "covey/error.h"

namespace covey {

template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(cat(parts...));
}

/// Fails with the text of `errno` appended.
[[noreturn]] void fail_errno(const std::string& what);

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::ostringstream out;
  std::string_view before;
  for (const auto& item : items) {
    out << before << item;
    before = separator;
  }
  return out.str();
}

/// Formats `value` with `digits` digits after the decimal point.
std::string fixed(double value, int digits);
/// "12%"
std::string percent(double share);
/// "1:02:03", or "2:03"
std::string duration(double seconds);

/// "1 column", or "2 columns"
std::string counted(std::int64_t count, std::string_view noun);
/// Returns a hint for a word that is not in `names`: "did you mean ...?" for a likely typo, or else "choose from ...".
std::string suggest(std::string_view word, const std::vector<std::string>& names);

std::string_view trim(std::string_view text);
std::string lower(std::string_view text);
std::vector<std::string> split(std::string_view text, char separator);

/// Parses all of `text` as a number, ignoring blanks around it. Returns nothing if that fails.
template <class T>
std::optional<T> parse_number(std::string_view text) {
  text = trim(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return value;
}

/// The enumerator whose position in `names` is that of `name`, in any letter case.
template <class Enum, class Names>
Enum parse_choice(std::string_view what, std::string_view name, const Names& names) {
  const auto found = std::ranges::find(names, lower(name));
  if (found == std::end(names)) fail("unknown ", what, " '", name, "'; choose from ", join(names));
  return static_cast<Enum>(found - std::begin(names));
}

}  // namespace covey
