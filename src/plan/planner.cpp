#include "plan/planner.h"

#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "base/text.h"
#include "plan/cost.h"
#include "plan/shares.h"

namespace covey::plan {
namespace {

using Kind = Weight::Kind;

// Predictions are not fine enough for smaller gains to be worth a change.
constexpr double kLeastGain = 1.03;
constexpr double kLeastGainToSplit = 1.05;
constexpr double kLeastGainToLeave = 1.1;

Plan plain_plan(const Model& model, const Profile& profile) {
  const int workers = static_cast<int>(profile.machines.size());
  // Owners divide the optimizer's state, and the inboxes for the others' gradients.
  double own = 0;
  double bytes = 1;
  for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
    const double trained = profile.uses[parameter].gradient_at >= 0 ? model[parameter].bytes() : 0;
    own += model[parameter].bytes() + trained;
    bytes += trained * (profile.state_slots + workers - 1);
  }
  constexpr double kUsableShare = 0.95;
  std::vector<double> speeds;
  std::vector<double> memory;
  for (const Machine& machine : profile.machines) {
    speeds.push_back(machine.speed);
    const double room = kUsableShare * machine.memory - machine.other_memory - machine.passes_memory - own;
    memory.push_back(std::max(room, bytes / 100));
  }
  const bool by_measure = profile.shares.empty() && profile.spans_hosts();
  return {{"", workers},
          by_measure ? shares_within(speeds, memory, bytes) : normalise_shares(profile.shares, workers),
          std::vector<Placement>(model.size())};
}

bool can_factor(const Profile& profile, std::size_t parameter) {
  return profile.may_factor && profile.uses[parameter].calls > 0;
}

// Returns the size of one worker's factors, as a fraction of the gradient's size.
double factors_size(const Model& model, const Profile& profile, std::size_t parameter) {
  const Weight& weight = model[parameter];
  const Use& use = profile.uses[parameter];
  const double elements = weight.kind == Kind::linear ? use.rows * static_cast<double>(weight.columns + weight.rows)
                                                      : use.touched * static_cast<double>(weight.columns);
  return elements / weight.count() / static_cast<double>(profile.machines.size());
}

void choose_for_one_host(const Model& model, const Profile& profile, Plan& plan) {
  for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
    if (gains_from_factors_within_a_host(model, profile, parameter))
      plan.place(model, parameter, {Choice::sliced_factors});
  }
}

class Search {
 public:
  Search(const Model& model, const Profile& profile, Plan plain)
      : model_(model),
        profile_(profile),
        costs_(model, profile, plain.shares),
        best_(std::move(plain)),
        rating_(costs_.rating(best_)) {
    for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
      if (profile.uses[parameter].gradient_at >= 0) large_.push_back(parameter);
    }
    std::ranges::stable_sort(large_, std::greater<>(), [&](std::size_t parameter) { return model[parameter].bytes(); });
    constexpr std::size_t kMaxSearched = 96;
    small_.assign(large_.begin() + std::min(kMaxSearched, large_.size()), large_.end());
    large_.resize(large_.size() - small_.size());
  }

  Plan run() {
    const Plan plain = best_;
    std::vector<Plan> starts = {plain, fewest_bytes(plain, Choice::gradient), fewest_bytes(plain, Choice::mirrored)};
    const double plain_rating = rating_;
    for (Plan& start : starts) adopt(improve(std::move(start), false), 1);
    if (rating_ * kLeastGain > plain_rating) best_ = plain, rating_ = plain_rating;
    if (profile_.may_split && !profile_.reveals) {
      for (Plan& start : std::vector{best_, with_all_pairs(best_)})
        adopt(improve(std::move(start), true), best_.splits_any() ? 1 : kLeastGainToSplit);
    }
    return best_;
  }

 private:
  void adopt(Plan plan, double least_gain) {
    const double rating = costs_.rating(plan);
    if (rating * least_gain < rating_) best_ = std::move(plan), rating_ = rating;
  }

  [[nodiscard]] bool has_small_factors(std::size_t parameter) const {
    return can_factor(profile_, parameter) && factors_size(model_, profile_, parameter) < 0.7;
  }

  [[nodiscard]] bool can_split(std::size_t parameter) const {
    const auto bias = model_[parameter].bias;
    return can_factor(profile_, parameter) && !profile_.uses[parameter].used_elsewhere &&
           !profile_.uses[parameter].is_read && !model_[parameter].tied && !model_[parameter].is_transposed &&
           (!bias || !model_[*bias].tied);
  }

  // Places one parameter, and then marks as paired only those layers whose partner is still split by rows.
  void place(Plan& plan, std::size_t parameter, Choice choice) const {
    plan.place(model_, parameter, {choice});
    for (const std::size_t first : large_) {
      const int second = profile_.uses[first].feeds;
      if (second < 0) continue;
      plan.placements[first].paired =
          plan.placements[first].choice == Choice::columns && plan.placements[second].choice == Choice::rows;
    }
  }

  // Returns false if `first` begins no pair.
  bool pair(Plan& plan, std::size_t first) const {
    const int second = profile_.uses[first].feeds;
    if (second < 0 || !can_split(first) || !can_split(second)) return false;
    place(plan, first, Choice::columns);
    place(plan, second, Choice::rows);
    return true;
  }

  [[nodiscard]] Plan with_all_pairs(Plan plan) const {
    for (const std::size_t first : large_) {
      const int second = profile_.uses[first].feeds;
      if (second >= 0 && !splits(plan.placements[first].choice) && !splits(plan.placements[second].choice))
        pair(plan, first);
    }
    return plan;
  }

  [[nodiscard]] Plan fewest_bytes(Plan plan, Choice if_uncompressed) const {
    for (std::size_t parameter = 0; parameter < model_.size(); ++parameter) {
      if (profile_.uses[parameter].gradient_at < 0) continue;
      const Choice otherwise = model_[parameter].compressed ? Choice::gradient : if_uncompressed;
      plan.place(model_, parameter, {otherwise});
      if (!has_small_factors(parameter)) continue;
      const double bytes = costs_.bytes(plan, parameter);
      plan.place(model_, parameter, {Choice::factors});
      const bool frees_the_tail = model_[parameter].kind == Kind::embedding && otherwise == Choice::mirrored;
      if (costs_.bytes(plan, parameter) >= bytes && !frees_the_tail) plan.place(model_, parameter, {otherwise});
    }
    return plan;
  }

  [[nodiscard]] std::vector<Choice> choices(const Plan& plan, std::size_t parameter, bool may_split) const {
    const Kind kind = model_[parameter].kind;
    if (kind == Kind::other && splits(plan.placements[parameter].choice)) return {};  // A bias goes with its layer.
    std::vector<Choice> all = {Choice::gradient};
    if (!model_[parameter].compressed) all.push_back(Choice::mirrored);
    if (has_small_factors(parameter)) all.insert(all.end(), {Choice::factors, Choice::sliced_factors});
    if (may_split && can_split(parameter)) all.push_back(Choice::rows);
    if (may_split && can_split(parameter) && kind == Kind::linear) all.push_back(Choice::columns);
    return all;
  }

  [[nodiscard]] Plan improve(Plan plan, bool may_split) const {
    double rating = costs_.rating(plan);
    const auto attempt = [&](auto change) {
      Plan changed = plan;
      change(changed);
      constexpr double kNoise = 1.0005;
      if (const double now = costs_.rating(changed); now * kNoise < rating) plan = std::move(changed), rating = now;
    };
    constexpr int kSweeps = 3;
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      for (const std::size_t parameter : large_) {
        if (may_split) attempt([&](Plan& changed) { pair(changed, parameter); });
        for (const Choice choice : choices(plan, parameter, may_split)) {
          attempt([&](Plan& changed) { place(changed, parameter, choice); });
        }
      }
      attempt([&](Plan& changed) {
        for (const std::size_t parameter : small_) {
          if (changed.placements[parameter].choice == Choice::mirrored) changed.placements[parameter] = {};
        }
      });
    }
    return plan;
  }

  const Model& model_;
  const Profile& profile_;
  CostModel costs_;
  Plan best_;
  double rating_;
  std::vector<std::size_t> large_;  // These are searched one by one, the largest first.
  std::vector<std::size_t> small_;
};

double predict_without(const Model& model, Profile profile, const std::set<int>& hosts) {
  std::erase_if(profile.machines, [&](const Machine& machine) { return hosts.contains(machine.host); });
  for (Machine& machine : profile.machines) machine.batch_share = machine.speed;
  profile.shares.clear();
  const Plan plan = choose(model, profile);
  return CostModel(model, profile, plan.shares).seconds(plan);
}

// Tries leaving out the slowest hosts, and those with the slowest links.
void find_slowing_hosts(const Model& model, const Profile& profile, PlanSummary& summary) {
  std::map<int, Machine> hosts;
  for (const Machine& machine : profile.machines) {
    const auto [host, fresh] = hosts.emplace(machine.host, machine);
    if (!fresh) host->second.speed += machine.speed;
  }
  std::vector<Machine> order;
  for (const auto& [number, host] : hosts) order.insert(order.begin(), host);
  const int first = profile.machines[0].host;
  std::set<std::set<int>> candidates;
  const auto add_candidates = [&](const std::vector<Machine>& ranked) {
    std::set<int> left_out;
    for (std::size_t count = 1; count < ranked.size(); ++count) {
      left_out.insert(ranked[count - 1].host);
      if (count <= 3 || std::has_single_bit(ranked.size() - count)) candidates.insert(left_out);
    }
  };
  for (const auto field : {&Machine::speed, &Machine::link_rate}) {
    std::ranges::stable_sort(order, {}, field);
    add_candidates(order);
    std::vector<Machine> first_last = order;
    std::ranges::stable_partition(first_last, [&](const Machine& machine) { return machine.host != first; });
    add_candidates(first_last);
  }
  // A job cannot drop rank 0, which writes its results. So noise in the speeds must not make that the advice.
  constexpr double kLeastGainToLeaveFirst = 2;
  double best = HUGE_VAL;
  for (const std::set<int>& left_out : candidates) {
    const double seconds = predict_without(model, profile, left_out);
    const double rating = seconds * (left_out.contains(first) ? kLeastGainToLeaveFirst : 1);
    if (seconds * kLeastGainToLeave >= summary.seconds || rating >= best) continue;
    best = rating;
    summary.seconds_without = seconds;
    summary.slowing.clear();
    for (int rank = 0; rank < summary.workers; ++rank) {
      if (left_out.contains(profile.machines[rank].host)) summary.slowing.push_back(rank);
    }
  }
}

}  // namespace

bool gains_from_factors_within_a_host(const Model& model, const Profile& profile, std::size_t parameter) {
  const double all_factors = factors_size(model, profile, parameter) * static_cast<double>(profile.machines.size());
  return can_factor(profile, parameter) && !profile.uses[parameter].used_elsewhere && all_factors < 1.0 / 3 &&
         model[parameter].bytes() > 2 * kMiB;
}

Plan choose(const Model& model, const Profile& profile) {
  Plan plan = plain_plan(model, profile);
  if (!profile.may_choose) return plan;
  if (profile.spans_hosts()) return Search(model, profile, std::move(plan)).run();
  // A worker that is alone gains nothing from factors if their product must be written to its arena after all.
  const bool writes_gradients =
      profile.reveals || profile.replicates || std::ranges::any_of(profile.uses, &Use::is_read);
  if (profile.machines.size() > 1 || !writes_gradients) choose_for_one_host(model, profile, plan);
  return plan;
}

PlanSummary summarise(const Model& model, const Plan& plan, const Profile* profile) {
  PlanSummary summary{.layers = std::vector<LayerPlan>(model.size()), .workers = static_cast<int>(plan.shares.size())};
  if (profile != nullptr) {
    summary = CostModel(model, *profile, plan.shares).summarise(plan);
    summary.batch_size = profile->rows;
    find_slowing_hosts(model, *profile, summary);
  }
  for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
    summary.layers[parameter].layer = model[parameter].label();
    const Placement& placement = plan.placements[parameter];
    std::string& choice = summary.layers[parameter].choice;
    if (plan.compresses(model, parameter)) {
      choice = model[parameter].compressed.value_or(Compressed()).label;
    } else if (placement.choice == Choice::stage) {
      choice = cat("stage ", int{placement.stage});
    } else {
      choice = kChoiceNames.at(static_cast<std::size_t>(placement.choice));
    }
  }
  return summary;
}

}  // namespace covey::plan
