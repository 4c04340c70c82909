// A plan as its reader sees it: the verdict, and a table of groups of like layers.
#include <array>
#include <iomanip>
#include <map>

#include "base/text.h"
#include "plan/words.h"

namespace covey {
namespace {

// Layers are alike if they have one choice and size, and their names differ only in the first number.
struct LikeLayers {
  std::string before;
  std::string after;
  std::vector<std::int64_t> numbers;
  LayerPlan sum;

  [[nodiscard]] std::string name() const {
    if (numbers.size() < 2) return sum.layer;
    std::vector<std::string> runs;
    for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
      while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
      runs.push_back(last > first ? cat(numbers[first], "-", numbers[last]) : cat(numbers[first]));
    }
    return cat(before, "{", join(runs, ","), "}", after);
  }
};

LikeLayers take_apart(const LayerPlan& layer) {
  const std::string& name = layer.layer;
  for (std::size_t first = 0, end = 0; first < name.size(); first = end + 1) {
    end = std::min(name.find('.', first), name.size());
    if (const auto number = parse_number<std::int64_t>(name.substr(first, end - first)))
      return {name.substr(0, first), name.substr(end), {*number}, layer};
  }
  return {name, "", {}, layer};
}

std::vector<LikeLayers> group_like_layers(const std::vector<LayerPlan>& layers) {
  std::vector<LikeLayers> groups;
  std::map<std::string, std::size_t> places;
  for (const LayerPlan& layer : layers) {
    LikeLayers one = take_apart(layer);
    const std::string key = cat(one.before, "\n", one.after, "\n", layer.choice, "\n", layer.memory);
    if (one.numbers.empty() || places.emplace(key, groups.size()).second) {
      groups.push_back(std::move(one));
      continue;
    }
    LikeLayers& group = groups[places[key]];
    group.numbers.push_back(one.numbers[0]);
    for (const auto field : {&LayerPlan::bytes, &LayerPlan::seconds, &LayerPlan::memory})
      group.sum.*field += layer.*field;
  }
  return groups;
}

std::string ranks_do_not_pay(const std::vector<int>& ranks) {
  constexpr std::size_t kMaxNamed = 8;
  if (ranks.size() > kMaxNamed) return cat(" ", ranks.size(), " of them do not pay");
  return cat(ranks.size() == 1 ? " Rank " : " Ranks ", join(ranks), ranks.size() == 1 ? " does" : " do", " not pay");
}

}  // namespace

std::string PlanSummary::verdict() const {
  using plan::milliseconds;
  if (seconds == 0) return "";
  if (workers == 1) return cat("1 worker should take ", milliseconds(seconds), " for a step.");
  std::string text =
      cat(plan::setting(*this), " should be ", plan::speed(seconds_alone / seconds), " as one: a step takes ",
          milliseconds(seconds), " in place of ", milliseconds(seconds_alone), ".");
  if (!idle.empty()) text += ranks_do_not_pay(idle) + (idle.size() == 1 ? ", and sits idle." : ", and sit idle.");
  if (!slowing.empty()) {
    text += cat(ranks_do_not_pay(slowing), ": ", counted(workers - std::ssize(slowing), "worker"), " would take ",
                milliseconds(seconds_without), ".");
  }
  return text;
}

std::string PlanSummary::table() const {
  std::string text = (seconds > 0 ? verdict() : plan::setting(*this)) + "\n" + (advice.empty() ? "" : advice + "\n");
  const std::vector<LikeLayers> groups = group_like_layers(layers);
  std::size_t width = 5;
  for (const LikeLayers& group : groups) width = std::max(width, group.name().size());
  const auto add = [&](std::string_view layer, std::string_view choice, const std::array<std::string, 3>& figures) {
    std::string line = cat(std::left, std::setw(static_cast<int>(width) + 2), layer, std::setw(14), choice);
    for (const std::string& figure : figures) line += seconds > 0 ? cat(std::setw(11), figure) : "";
    text += cat(trim(line), "\n");
  };
  const auto add_row = [&](std::string_view name, const LayerPlan& row) {
    add(name, row.choice, {plan::amount(row.bytes), plan::milliseconds(row.seconds), plan::amount(row.memory)});
  };
  add("layer", "choice", {"bytes", "time", "memory"});
  for (const LikeLayers& group : groups) add_row(group.name(), group.sum);
  if (seconds > 0) add_row("step", {"", "", bytes, seconds, memory});
  return text;
}

}  // namespace covey
