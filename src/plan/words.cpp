#include "plan/words.h"

#include <cmath>
#include <map>
#include <utility>

#include "base/text.h"
#include "plan/plan.h"

namespace covey {
namespace {

std::string rounded(double value) { return fixed(value, value < 100 ? 1 : 0); }

}  // namespace

std::string plan::setting(const PlanSummary& summary) {
  const std::string workers = counted(summary.workers, "worker");
  if (summary.link_rate == 0) return workers + (summary.seconds > 0 && summary.workers > 1 ? " on one host" : "");
  return cat(workers, " at ", plan::link_rate(summary.link_rate), " with ", plan::milliseconds(summary.delay),
             " of delay");
}

double parse_link_rate(std::string_view text) {
  std::string rest = lower(trim(text));
  for (const std::string_view unit : {"bit/s", "bits", "bit", "bps"}) {
    if (!rest.ends_with(unit)) continue;
    rest.resize(rest.size() - unit.size());
    const std::size_t prefix = rest.empty() ? std::string::npos : std::string_view("kmgt").find(rest.back());
    if (prefix != std::string::npos) rest.pop_back();
    const double bits = parse_number<double>(rest).value_or(0) * std::pow(1e3, static_cast<double>(prefix + 1));
    if (bits > 0 && std::isfinite(bits)) return bits / 8;
  }
  fail("'", text, "' is no link rate; write one in bits a second, such as 100mbit, 1gbit or 2.5gbit");
}

std::string plan::speed(double gain) {
  const double factor = std::max(gain, 1 / gain);
  return factor < 1.05 ? "about as fast" : rounded(factor) + (gain >= 1 ? " times as fast" : " times as slow");
}

std::string plan::amount(double bytes) {
  return bytes >= 1e9   ? rounded(bytes / 1e9) + " GB"
         : bytes >= 1e6 ? rounded(bytes / 1e6) + " MB"
                        : rounded(bytes / 1e3) + " kB";
}

std::string plan::link_rate(double bytes) { return rounded(bytes * 8 / 1e6) + " Mbit/s"; }

std::string plan::milliseconds(double seconds) { return rounded(seconds * 1e3) + " ms"; }

std::string plan::in_one_line(const PlanSummary& summary) {
  std::vector<std::string> parts;
  std::map<std::string, std::vector<std::string>> by_choice;
  for (const LayerPlan& layer : summary.layers) by_choice[layer.choice].push_back(cat('"', layer.layer, '"'));
  // Layers are named where the choice is unusual and they are few.
  const auto add = [&](const std::string& choice, std::string_view words, std::size_t most_named) {
    const std::vector<std::string> names = std::exchange(by_choice[choice], {});
    if (names.empty()) return;
    parts.push_back(cat(words, ": ",
                        names.size() > most_named ? counted(std::ssize(names), "parameter")
                                                  : (names.size() == 1 ? "layer " : "layers ") + join(names)));
  };
  constexpr std::size_t kMaxNamed = 4;
  add("rows", "split by rows", kMaxNamed);
  add("columns", "split by columns", kMaxNamed);
  add("factors", "sufficient factors", kMaxNamed);
  add("sliced-factors", "sufficient factors with a sharded update", kMaxNamed);
  add("mirrored", "mirrored", 0);
  add("gradient", "sharded", 0);
  for (const auto& [choice, names] : by_choice) add(choice, choice, 0);
  if (summary.seconds > 0 && summary.link_rate > 0) {
    parts.push_back(cat("a step should send ", amount(summary.bytes), " and take ", milliseconds(summary.seconds)));
  }
  return cat("plan for ", setting(summary), ": ", join(parts, "; "));
}

}  // namespace covey
