#include "pipeline/words.h"

#include <utility>

#include "base/text.h"

namespace covey::pipeline {

std::string in_words(const Workload& workload, const Stages& stages, const RankNames& name) {
  const auto names = [&](std::size_t stage) {
    std::vector<std::string> replicas;
    replicas.reserve(stages.pipelines.size());
    for (const std::vector<int>& ranks : stages.pipelines) replicas.push_back(name(ranks[stage]));
    return join(replicas, " and ");
  };
  const std::size_t count = stages.pipelines[0].size();
  if (count == 1) return cat("the whole model on ", names(0));
  std::vector<std::string> parts;
  for (std::size_t stage = 1; stage < count; ++stage) {
    std::vector<const Unit*> held;
    for (std::size_t index = 0; index < workload.units.size(); ++index) {
      if (std::cmp_equal(stages.of_unit[index], stage)) held.push_back(&workload.units[index]);
    }
    const bool ends_inside = std::next(held.back())->is_second_half;
    std::string last = cat(ends_inside ? "the first half of \"" : "\"", held.back()->name, '"');
    const std::string first = cat(held[0]->is_second_half ? "the second half of \"" : "\"", held[0]->name, '"');
    if (held[0]->name == held.back()->name) {
      parts.push_back(cat(ends_inside ? last : first, " on ", names(stage)));
    } else {
      parts.push_back(cat(first, " to ", last, " on ", names(stage)));
    }
  }
  return cat(join(parts, "; "), "; the rest on ", names(0), "; ", stages.micro_batches,
             stages.micro_batches == 1 ? " micro-batch" : " micro-batches");
}

std::vector<int> idle_ranks(const Workload& workload, const Stages& stages) {
  std::vector<int> idle;
  for (int rank = 0; rank < std::ssize(workload.machines); ++rank) {
    if (std::ranges::none_of(stages.pipelines, [&](const auto& ranks) { return std::ranges::count(ranks, rank) > 0; }))
      idle.push_back(rank);
  }
  return idle;
}

}  // namespace covey::pipeline
