#include "base/text.h"

#include <cctype>
#include <cerrno>
#include <cmath>
#include <iomanip>
#include <system_error>

namespace covey {

void fail_errno(const std::string& what) { fail(what, ": ", std::generic_category().message(errno)); }

std::string fixed(double value, int digits) { return cat(std::fixed, std::setprecision(digits), value); }

std::string percent(double share) { return fixed(100 * share, 0) + "%"; }

std::string duration(double seconds) {
  const long whole = std::lround(std::clamp(seconds, 0.0, 1e9));
  const auto padded = [](long number) { return cat(std::setw(2), std::setfill('0'), number); };
  return cat(whole < 3600 ? cat(whole / 60) : cat(whole / 3600, ":", padded(whole / 60 % 60)), ":", padded(whole % 60));
}

std::string counted(std::int64_t count, std::string_view noun) { return cat(count, " ", noun, count == 1 ? "" : "s"); }

std::string suggest(std::string_view word, const std::vector<std::string>& names) {
  const std::string typed = lower(word);
  for (const std::string& name : names) {
    // Once their common prefix and suffix are removed, a typo leaves one letter, or two swapped letters.
    std::string_view left = typed;
    std::string_view right = name;
    for (; !left.empty() && right.starts_with(left.front()); right.remove_prefix(1)) left.remove_prefix(1);
    for (; !left.empty() && right.ends_with(left.back()); right.remove_suffix(1)) left.remove_suffix(1);
    const bool is_swap = left.size() == 2 && right == std::string{left[1], left[0]};
    if (name.size() > 3 && (is_swap || (left.size() <= 1 && right.size() <= 1))) return cat("did you mean ", name, "?");
  }
  return "choose from " + join(names);
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  const auto first = text.find_first_not_of(kBlanks);
  if (first == std::string_view::npos) return text.substr(0, 0);
  return text.substr(first, text.find_last_not_of(kBlanks) - first + 1);
}

std::string lower(std::string_view text) {
  std::string result(text);
  for (char& letter : result) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return result;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (auto end = text.find(separator); end != std::string_view::npos; end = text.find(separator)) {
    parts.emplace_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  parts.emplace_back(text);
  return parts;
}

}  // namespace covey
