#include <nlohmann/json.hpp>

#include "base/text.h"
#include "cluster/shepherd.h"

namespace covey::cluster {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Assignment, command, is_own_verb, python, folder, variables, defaults,
                                                local_rank, local_size, pin, choose_port, remote, timeout, store_port,
                                                store_gateway)

std::string Assignment::to_line() const {
  try {
    return nlohmann::json{{"version", kShepherdVersion}, {"assignment", *this}}.dump() + "\n";
  } catch (const nlohmann::json::exception&) {
    fail("the command, its folder and its variables must be UTF-8 text");
  }
}

Assignment Assignment::from_line(const std::string& line) {
  const auto fields = nlohmann::json::parse(line);
  if (fields.at("version") != kShepherdVersion) fail("this host has another Covey release than the launcher");
  return fields.at("assignment");
}

std::pair<News, std::string_view> read_news(std::string_view line) {
  const auto mark = line.find(kMark);
  if (mark == std::string_view::npos || mark + 2 > line.size()) return {News::output, line};
  return {static_cast<News>(line[mark + 1]), line.substr(mark + 2)};
}

}  // namespace covey::cluster
