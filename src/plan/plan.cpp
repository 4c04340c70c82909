#include "plan/plan.h"

#include <algorithm>
#include <numeric>

#include "plan/shares.h"

namespace covey::plan {

void Plan::place(const Model& model, std::size_t parameter, Placement placement) {
  const bool took_bias = placements[parameter].choice == Choice::columns;
  placements[parameter] = placement;
  const auto bias = model[parameter].bias;
  if (bias && (took_bias || placement.choice == Choice::columns)) {
    placements[*bias] = placement.choice == Choice::columns ? placement : Placement{};
  }
}

bool Plan::splits_any() const { return std::ranges::any_of(placements, splits, &Placement::choice); }

bool Plan::compresses(const Model& model, std::size_t parameter) const {
  return shares.size() > 1 && placements[parameter].choice == Choice::gradient && model[parameter].compressed;
}

std::pair<std::size_t, std::size_t> Plan::units_of(int axis, int coordinate, std::size_t units) const {
  std::vector<double> along(mesh.size(axis));
  for (int rank = 0; rank < std::ssize(shares); ++rank) along[mesh.coordinate(axis, rank)] += shares[rank];
  const auto [first, end] = share_range(along, coordinate, static_cast<std::int64_t>(units));
  return {first, end - first};
}

std::vector<Holding> Plan::holdings(const Model& model, int rank) const {
  std::vector<Holding> result(model.size());
  for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
    const Weight& weight = model[parameter];
    const auto [choice, axis, paired, stage, keeps_factors] = placements[parameter];
    Holding& holding = result[parameter] = {.rows = weight.rows, .columns = weight.columns};
    if (choice == Choice::mirrored || choice == Choice::factors) holding.kind = Holding::Kind::mirrored;
    if (const std::size_t rows = weight.compressed.value_or(Compressed()).mirrored_rows;
        rows > 0 && compresses(model, parameter))
      holding = {.kind = Holding::Kind::mirrored, .rows = rows, .columns = weight.rows * weight.columns / rows};
    if (has_factors(choice) || keeps_factors != 0) {
      holding.factors =
          weight.kind == Weight::Kind::embedding ? Holding::Factors::numbered_rows : Holding::Factors::product;
    }
    if (choice == Choice::stage) {
      holding.kind = Holding::Kind::staged;
      holding.line = {pipelines[pipeline_of(pipelines, rank)].at(stage)};
      holding.blocks.assign(shares.size(), {0, 0, 0, weight.columns});
      for (const std::vector<int>& ranks : pipelines) holding.blocks.at(ranks.at(stage)).rows = weight.rows;
    }
    if (!splits(choice)) continue;
    holding.kind = Holding::Kind::split;
    holding.line = mesh.line(axis, rank);
    const bool by_inputs = choice == Choice::rows && weight.kind == Weight::Kind::linear;
    for (int holder = 0; holder < std::ssize(shares); ++holder) {
      const auto [first, count] =
          units_of(axis, mesh.coordinate(axis, holder), by_inputs ? weight.columns : weight.rows);
      holding.blocks.push_back(by_inputs ? Block{0, weight.rows, first, count}
                                         : Block{first, count, 0, weight.columns});
    }
  }
  return result;
}

std::size_t pipeline_of(std::span<const std::vector<int>> pipelines, int rank) {
  const auto found =
      std::ranges::find_if(pipelines, [&](const auto& ranks) { return std::ranges::count(ranks, rank) > 0; });
  return found == pipelines.end() ? 0 : found - pipelines.begin();
}

std::vector<double> shares_within(std::span<const double> speeds, std::span<const double> memory, double bytes) {
  const int workers = static_cast<int>(speeds.size());
  if (std::accumulate(memory.begin(), memory.end(), 0.0) <= bytes) return normalise_shares(memory, workers);
  std::vector<int> order(workers);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int rank) { return memory[rank] / speeds[rank]; });
  std::vector<double> shares(workers);
  double left = 1;
  double speed_left = std::accumulate(speeds.begin(), speeds.end(), 0.0);
  for (const int rank : order) {
    shares[rank] = std::min(left * speeds[rank] / speed_left, memory[rank] / bytes);
    left = std::max(0.0, left - shares[rank]);
    speed_left -= speeds[rank];
  }
  return normalise_shares(shares, workers);
}

}  // namespace covey::plan
