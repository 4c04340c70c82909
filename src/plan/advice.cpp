#include "plan/advice.h"

#include "base/text.h"
#include "plan/words.h"

namespace covey::plan {
namespace {

constexpr double kGainThatPays = 1.2;
constexpr double kLeastImprovement = 1.15;
constexpr double kEfficiencyThatSuffices = 0.8;

struct Candidate {
  std::string words;
  WhatIf what_if;
};

// Changes that keep the result come first, and those that change the training most, or cost money, come last.
std::vector<Candidate> candidates_for(const PlanSummary& summary, const WhatIf& asked, const Remedies& remedies) {
  std::vector<Candidate> all;
  const auto add = [&](std::string words) -> WhatIf& { return all.emplace_back(std::move(words), asked).what_if; };
  const auto add_batches = [&](std::initializer_list<int> factors) {
    for (const int factor : factors) {
      const double rows = summary.batch_size * factor;
      if (rows > 0) add(cat("a global batch of ", fixed(rows, 0))).changes.batch_size = rows;
    }
  };
  for (const std::string& strategy : remedies.strategies) add("strategy " + strategy).changes.strategy = strategy;
  add_batches({2, 4});
  for (const auto& [name, kind] : remedies.compressions)
    add(cat("compression ", name, ", which is lossy")).changes.compression = kind;
  add_batches({8, 16});
  if (remedies.local_sgd) add("strategy local-sgd, which is not exact").changes.strategy = "local-sgd";
  for (const double bits : {1e9, 2.5e9, 1e10}) {
    if (asked.cluster && bits / 8 > 2 * asked.cluster->link_rate)
      add("a link of " + link_rate(bits / 8)).cluster = Cluster{summary.workers, bits / 8, summary.delay};
  }
  return all;
}

}  // namespace

std::string advise(const PlanSummary& summary, const WhatIf& asked, const Remedies& remedies,
                   const std::function<PlanSummary(const WhatIf&)>& predict) {
  if (summary.seconds == 0 || summary.link_rate == 0) return "";
  const double gain = summary.seconds_alone / summary.seconds;
  if (gain >= kEfficiencyThatSuffices * summary.workers) return "";
  std::vector<std::string> sentences;
  for (const Candidate& candidate : candidates_for(summary, asked, remedies)) {
    const PlanSummary changed = predict(candidate.what_if);
    const double new_gain = changed.seconds_alone / changed.seconds;
    if (new_gain < std::max(kGainThatPays, kLeastImprovement * gain)) continue;
    sentences.push_back(cat("With ", candidate.words, ", the workers would be ", speed(new_gain), " as one."));
    break;
  }
  if (remedies.forward_backward && gain < kGainThatPays) {
    sentences.emplace_back(
        "This counts no pipeline: between hosts, a loop that calls forward_backward() may get one, and leaves hosts "
        "idle that do not pay.");
  }
  return join(sentences, " ");
}

}  // namespace covey::plan
