#include "pipeline/partition.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "pipeline/simulation.h"

namespace covey::pipeline {
namespace {

// Predictions are not fine enough for smaller gains to be worth another worker, or a cut inside a block.
constexpr double kLeastGainForAWorker = 1.04;
constexpr double kLeastGainForAHalf = 1.01;
// Where a pipeline is asked for and does not pay, the fastest cut would otherwise give a stage only an activation.
constexpr double kLeastGainForNoWeights = 2;
constexpr std::array kMicroBatches = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64};

struct Candidate {
  Stages stages;
  double rating = HUGE_VAL;
};

// Finds the cuts for given pipelines. Holder h gets the movable units from cut h - 1 up to cut h.
class CutSearch {
 public:
  CutSearch(const Workload& workload, std::vector<std::vector<int>> pipelines)
      : workload_(workload), pipelines_(std::move(pipelines)), holders_(std::ssize(pipelines_[0]) - 1) {
    for (std::size_t index = 1; index < workload.units.size(); ++index) {
      const Unit& unit = workload.units[index];
      if (unit.is_movable ? unit.may_begin_stage : workload.units[index - 1].is_movable) places_.push_back(index);
    }
  }

  Candidate run() {
    if (holders_ == 0) return with_best_micro_batches({});
    if (std::ssize(places_) <= holders_ || workload_.couples_rows) return {};
    Candidate best;
    for (const double driver_first : {0.0, 0.5, 1.0}) {
      Candidate found = climb(by_speed(driver_first));
      if (found.rating < best.rating) best = std::move(found);
    }
    return best;
  }

 private:
  using Cuts = std::vector<std::ptrdiff_t>;  // These are indices into `places_`.

  // Divides the work by the workers' speeds. `driver_first` is the part of the driver's own blocks that comes first.
  [[nodiscard]] Cuts by_speed(double driver_first) const {
    std::vector<double> movable_before = {0};
    double total = 0;
    for (const Unit& unit : workload_.units) {
      movable_before.push_back(movable_before.back() + (unit.is_movable ? unit.seconds : 0));
      total += unit.seconds;
    }
    std::vector<double> speeds;
    for (const int rank : pipelines_[0]) speeds.push_back(workload_.machines[rank].speed);
    const double of_holders = std::accumulate(speeds.begin() + 1, speeds.end(), 0.0);
    const double lent = std::min(movable_before.back(), total * of_holders / (of_holders + speeds[0]));
    double at = (movable_before.back() - lent) * driver_first;
    Cuts cuts;
    for (std::ptrdiff_t cut = 0; cut <= holders_; ++cut) {
      at += cut > 0 ? lent * speeds[cut] / of_holders : 0;
      const auto distance = [&](std::size_t place) {
        return cut == holders_ && workload_.units[place].is_second_half ? HUGE_VAL
                                                                        : std::abs(movable_before[place] - at);
      };
      const std::ptrdiff_t nearest = std::ranges::min_element(places_, {}, distance) - places_.begin();
      cuts.push_back(std::clamp(nearest, cuts.empty() ? 0 : cuts.back() + 1, std::ssize(places_) - 1 - holders_ + cut));
    }
    return cuts;
  }

  // Moves single cuts, and all the cuts up to or from one, for as long as that helps.
  [[nodiscard]] Candidate climb(Cuts cuts) const {
    Candidate best = with_best_micro_batches(cuts);
    for (bool has_improved = true; std::exchange(has_improved, false);) {
      const auto attempt = [&](std::ptrdiff_t first, std::ptrdiff_t last, int distance) {
        Cuts moved = cuts;
        for (std::ptrdiff_t cut = first; cut <= last; ++cut) moved[cut] += distance;
        Candidate other = rate(moved, best.stages.micro_batches);
        if (!(other.rating < best.rating * (1 - 1e-6))) return;
        best = std::move(other);
        cuts = std::move(moved);
        has_improved = true;
      };
      for (std::ptrdiff_t cut = 0; cut <= holders_; ++cut) {
        for (const int distance : {1, -1, 2, -2}) {
          attempt(cut, cut, distance);
          attempt(0, cut, distance);
          attempt(cut, holders_, distance);
        }
      }
      if (has_improved) best = with_best_micro_batches(cuts);
    }
    return best;
  }

  [[nodiscard]] Candidate with_best_micro_batches(const Cuts& cuts) const {
    Candidate best;
    const double rows = workload_.couples_rows ? 1 : workload_.rows / static_cast<double>(pipelines_.size());
    for (const int count : kMicroBatches) {
      if (count > std::max(rows, 1.0)) break;
      Candidate other = rate(cuts, count);
      if (other.rating < best.rating) best = std::move(other);
    }
    return best;
  }

  [[nodiscard]] Candidate rate(const Cuts& cuts, int micro_batches) const {
    const auto& units = workload_.units;
    if (!cuts.empty() && (cuts[0] < 0 || cuts.back() >= std::ssize(places_) ||
                          std::ranges::adjacent_find(cuts, std::greater_equal()) != cuts.end() ||
                          units[places_[cuts.back()]].is_second_half)) {
      return {};
    }
    Stages stages{.pipelines = pipelines_, .of_unit = std::vector<int>(units.size()), .micro_batches = micro_batches};
    double penalty = 1;
    for (int holder = 1; holder <= holders_; ++holder) {
      const std::size_t first = places_[cuts[holder - 1]];
      bool has_weights = false;
      for (std::size_t index = first; index < places_[cuts[holder]]; ++index) {
        stages.of_unit[index] = units[index].is_movable ? holder : 0;
        has_weights = has_weights || (units[index].is_movable && units[index].weight_bytes > 0);
      }
      if (std::ranges::count(stages.of_unit, holder) == 0) return {};
      penalty *= has_weights ? 1 : kLeastGainForNoWeights;
      penalty *= units[first].is_second_half ? kLeastGainForAHalf : 1;
    }
    const plan::Machine& driver = workload_.machines[pipelines_[0][0]];
    constexpr double kNegligibleShare = 0.01;
    stages.gathers_rows = driver.link_rate > 0 && workload_.rows * workload_.row_bytes / driver.link_rate >
                                                      kNegligibleShare * seconds_of_passes(workload_, workload_.rows);
    stages.limits = limits_for(workload_, stages);
    const double seconds = rating(workload_, stages);
    return {std::move(stages), seconds * penalty};
  }

  const Workload& workload_;
  std::vector<std::vector<int>> pipelines_;
  std::ptrdiff_t holders_;
  std::vector<std::size_t> places_;  // The units before which a cut may lie.
};

// Returns the orders in which workers are worth adding. The first of each is the driver.
std::vector<std::vector<int>> orders_of_ranks(const Workload& workload) {
  std::vector<std::vector<int>> orders;
  std::vector<int> ranks(workload.machines.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  const auto add = [&](std::vector<int> order) {
    if (std::ranges::count(orders, order) == 0) orders.push_back(std::move(order));
  };
  const auto by = [&](double plan::Machine::* field, double step) {
    const double most = std::ranges::max(workload.machines, {}, field).*field;
    std::vector<int> order = ranks;
    // Rounding keeps the order of the ranks among workers that are nearly alike.
    std::ranges::stable_sort(order, {}, [&](int rank) {
      return most > 0 ? std::floor((1 - workload.machines[rank].*field / most) / step) : 0;
    });
    return order;
  };
  ranks = by(&plan::Machine::speed, 0.15);
  add(ranks);
  add(by(&plan::Machine::link_rate, 0.5));
  add(by(&plan::Machine::memory, 0.3));
  return orders;
}

}  // namespace

double rating(const Workload& workload, const Stages& stages) {
  constexpr double kPenalty = 1000;
  const Prediction prediction = simulate(workload, stages);
  return prediction.seconds * (prediction.overflow > 0 ? kPenalty * (1 + kPenalty * prediction.overflow) : 1);
}

std::optional<Stages> partition(const Workload& workload, bool uses_all) {
  Candidate best;
  if (!workload.fixed_pipelines.empty()) best = CutSearch(workload, workload.fixed_pipelines).run();
  for (const std::vector<int>& order :
       workload.fixed_pipelines.empty() ? orders_of_ranks(workload) : std::vector<std::vector<int>>()) {
    for (int count = 1; count <= std::min<std::ptrdiff_t>(kMaxStages, std::ssize(order)); ++count) {
      Candidate other = CutSearch(workload, {{order.begin(), order.begin() + count}}).run();
      if (other.rating == HUGE_VAL) break;
      const std::ptrdiff_t more = best.rating == HUGE_VAL ? 0 : count - std::ssize(best.stages.pipelines[0]);
      const bool is_better = other.rating * (more < 0 ? 1 : kLeastGainForAWorker) < best.rating;
      if (uses_all && more != 0 ? more > 0 : is_better) best = std::move(other);
    }
  }
  if (best.rating == HUGE_VAL) return std::nullopt;
  return std::move(best.stages);
}

}  // namespace covey::pipeline
