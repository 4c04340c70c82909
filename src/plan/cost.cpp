#include "plan/cost.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "plan/shares.h"

namespace covey::plan {
namespace {

constexpr double kSecondsPerExchange = 150e-6;
constexpr double kSecondsPerMessage = 15e-6;
// This covers a step's reports and fences between two workers.
constexpr double kBytesPerPair = 600;

std::vector<double> batch_shares(const Profile& profile) {
  std::vector<double> shares;
  shares.reserve(profile.machines.size());
  for (const Machine& machine : profile.machines)
    shares.push_back(profile.batch > 0 ? machine.speed : machine.batch_share);
  return normalise_shares(shares, static_cast<int>(shares.size()));
}

}  // namespace

double fixed_seconds(const Model& model, const Profile& profile) {
  double weights = 0;
  for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
    const bool is_read = profile.uses[parameter].gradient_at >= 0 && model[parameter].kind != Weight::Kind::embedding;
    weights += is_read ? model[parameter].count() : 0;
  }
  return std::min(weights / profile.update_rate, profile.seconds / 2);
}

bool writes_gradient(const Profile& profile, const Plan& plan, std::size_t parameter) {
  const Use& use = profile.uses[parameter];
  const bool is_multiplied_out = profile.reveals || profile.replicates || use.is_read || use.used_elsewhere;
  return use.gradient_at >= 0 && (is_multiplied_out || !has_factors(plan.placements[parameter].choice));
}

CostModel::CostModel(const Model& model, const Profile& profile, std::span<const double> shares)
    : model_(model),
      profile_(profile),
      shares_(shares.begin(), shares.end()),
      fed_by_(model.size(), -1),
      workers_(static_cast<double>(shares.size())),
      link_rate_(kSharedMemoryRate) {
  const std::vector<double> rows = batch_shares(profile);
  const double others = workers_ - 1;
  const double fixed = fixed_seconds(model, profile);
  std::map<int, double> on_host;
  for (const Machine& machine : profile.machines) ++on_host[machine.host];
  for (std::size_t rank = 0; rank < shares.size(); ++rank) {
    const Machine& machine = profile.machines[rank];
    const double neighbours = on_host[machine.host];
    if (neighbours < workers_) {
      const double far = (workers_ - neighbours) / others;
      far_ += far / workers_;
      link_rate_ = std::min(link_rate_, machine.link_rate / neighbours / far);
      delay_ = std::max(delay_, machine.delay);
    }
    const double least_rows = profile.batch > 0 ? 1 / profile.batch : 0;
    passes_ = std::max(passes_, (fixed + (profile.seconds - fixed) * std::max(rows[rank], least_rows)) / machine.speed);
    by_rows_ = std::max(by_rows_, rows[rank] / machine.speed);
    slowest_ = std::max(slowest_, 1 / machine.speed);
    dealt_ = std::max(dealt_, shares[rank] / machine.speed);
    to_owners_ = {std::max({to_owners_.busiest, 1 - shares[rank], others * shares[rank]}), others};
    rows_to_everyone_ = {std::max({rows_to_everyone_.busiest, 1 - rows[rank], others * rows[rank]}), others};
    transposing_ = {std::max({transposing_.busiest, rows[rank] * (1 - shares[rank]), shares[rank] * (1 - rows[rank])}),
                    transposing_.total + rows[rank] * (1 - shares[rank])};
  }
  to_everyone_ = {others, others * workers_};

  double backward_begins = 1;
  for (const Use& use : profile.uses) {
    if (use.gradient_at >= 0) backward_begins = std::min(backward_begins, use.gradient_at);
  }
  for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
    const Use& use = profile.uses[parameter];
    if (use.feeds >= 0) fed_by_.at(use.feeds) = static_cast<int>(parameter);
    if (use.gradient_at < 0) continue;
    events_.push_back({use.gradient_at, parameter, backward});
    if (model[parameter].kind == Weight::Kind::linear) events_.push_back({use.input_at, parameter, forward});
    if (model[parameter].kind != Weight::Kind::embedding) continue;
    events_.push_back({use.input_at, parameter, forward});
    events_.push_back({backward_begins, parameter, early});
  }
  std::ranges::stable_sort(events_, {}, &Event::at);
  set_budgets();
}

// One process frees its activations as it makes its gradients, so it never has all of both.
void CostModel::set_budgets() {
  constexpr double kMargin = 1.02;
  double lasting = 0;
  double gradients = 0;
  double activations = 0;
  for (std::size_t parameter = 0; parameter < model_.size(); ++parameter) {
    const double trained = profile_.uses[parameter].gradient_at >= 0 ? model_[parameter].bytes() : 0;
    lasting += model_[parameter].bytes() + trained * profile_.state_slots;
    gradients += trained;
    moving_ = std::max(moving_, trained * profile_.state_slots / workers_);
  }
  for (const Machine& machine : profile_.machines) activations += machine.passes_memory;
  budgets_ = memory({{"", static_cast<int>(shares_.size())}, shares_, std::vector<Placement>(model_.size())});
  for (std::size_t rank = 0; rank < budgets_.size(); ++rank) {
    const double other = profile_.machines[rank].other_memory;
    const double alone = other + lasting + std::max(gradients, activations);
    budgets_[rank] = other > 0 ? std::max(budgets_[rank], kMargin * alone) : HUGE_VAL;
  }
}

std::vector<double> CostModel::lasting_memory_of(std::span<const Cost> costs) const {
  double own = 0;
  double shared = 0;
  for (const Cost& cost : costs) own += cost.own_memory, shared += cost.shared_memory;
  std::vector<double> bytes(shares_.size());
  std::ranges::transform(shares_, bytes.begin(), [&](double share) { return own + shared * share; });
  return bytes;
}

std::vector<double> CostModel::memory_of(std::span<const Cost> costs) const {
  std::vector<double> bytes = lasting_memory_of(costs);
  for (std::size_t rank = 0; rank < bytes.size(); ++rank)
    bytes[rank] += profile_.machines[rank].other_memory + std::max(profile_.machines[rank].passes_memory, moving_);
  return bytes;
}

void CostModel::send(Cost& cost, Moment moment, const Pattern& pattern, double bytes) const {
  cost.sending[moment] += bytes * pattern.busiest / link_rate_;
  cost.bytes += bytes * pattern.total * far_ * kWireOverhead;
}

CostModel::Cost CostModel::cost_of(const Plan& plan, std::size_t parameter) const {
  const Weight& weight = model_[parameter];
  const Use& use = profile_.uses[parameter];
  const Choice choice = plan.placements[parameter].choice;
  const bool embeds = weight.kind == Weight::Kind::embedding;
  const Compressed whole{.bytes = weight.bytes()};
  const Compressed sent = plan.compresses(model_, parameter) ? weight.compressed.value_or(whole) : whole;
  const bool by_all = choice == Choice::mirrored || choice == Choice::factors || sent.mirrored_rows > 0;
  const bool sliced = !by_all && !splits(choice);
  const auto width = static_cast<double>(size_of(weight.dtype));
  // A split layer's place in the arena is untouched, and its shard is counted below.
  Cost cost{.own_memory = weight.bytes() * ((splits(choice) && use.gradient_at >= 0 ? 0 : 1) +
                                            (writes_gradient(profile_, plan, parameter) ? 1 : 0))};
  if (use.gradient_at < 0) return cost;

  const double update = weight.count() / profile_.update_rate;
  const double state = weight.bytes() * profile_.state_slots;
  cost.update += sent.seconds * slowest_ + (profile_.replicates ? update * slowest_ : 0);
  cost.own_memory += sent.copies * weight.bytes() + (profile_.replicates ? state : 0);
  // These two are dealt among the owners, unless every worker owns the whole.
  double work = profile_.replicates ? 0 : update;
  double kept = (profile_.replicates ? 0 : state) + (splits(choice) ? weight.bytes() : 0);
  if (sent.mirrored_rows > 0) {
    send(cost, after_update, to_owners_, 2 * sent.bytes);  // The all-reduce overlaps with the update.
  } else if (!has_factors(choice) || use.used_elsewhere) {
    send(cost, embeds && sends_factors(choice) ? early : backward, by_all ? to_everyone_ : to_owners_, sent.bytes);
    kept += (workers_ - 1) * weight.bytes() * (by_all ? 1 : far_);
  }
  if (sliced) {
    const double combined_gradient = profile_.reveals || profile_.replicates ? weight.bytes() : 0;
    send(cost, after_update, to_owners_, (profile_.replicates ? 0 : sent.bytes) + combined_gradient);
  }

  if (has_factors(choice) && weight.kind != Weight::Kind::other) {
    const double inputs = embeds ? use.touched * 8 : use.rows * static_cast<double>(weight.columns) * width;
    const double outputs = embeds ? use.touched * static_cast<double>(weight.columns) * width
                                  : use.rows * static_cast<double>(weight.rows) * width;
    const double product = embeds ? 0 : 2 * use.rows * weight.count() * width / sizeof(float) / profile_.product_rate;
    work += product * use.work;
    const double trip = weight.count() / profile_.update_rate / 3;
    cost.spared =
        product * by_rows_ + trip * (slowest_ + (splits(choice) && !embeds ? 2 * (slowest_ - dealt_ * workers_) : 0));
    cost.own_memory += inputs + outputs;
    if (splits(choice)) {
      // One worker's rows go through the shard, which is read from memory for them, while another's travel.
      cost.hidden = product * by_rows_ / workers_ + (embeds ? 0 : trip * dealt_);
      add_split(plan, parameter, cost);
    } else {
      send(cost, embeds ? backward : forward, rows_to_everyone_, inputs);
      send(cost, backward, rows_to_everyone_, outputs);
    }
  }
  cost.update += work * (by_all ? slowest_ : dealt_);
  (by_all ? cost.own_memory : cost.shared_memory) += kept;
  return cost;
}

void CostModel::add_split(const Plan& plan, std::size_t parameter, Cost& cost) const {
  const Weight& weight = model_[parameter];
  const Use& use = profile_.uses[parameter];
  const auto exchange = [&](Moment moment, const Pattern& pattern, std::size_t units) {
    send(cost, moment, pattern, use.rows * static_cast<double>(units * size_of(weight.dtype)));
    cost.exchanges[moment] += use.calls;
    cost.bytes += use.calls * to_everyone_.total * far_ * kBytesPerPair / 2;
  };
  const bool by_columns = plan.placements[parameter].choice == Choice::columns;
  const int source = fed_by_[parameter];
  if (weight.kind == Weight::Kind::embedding) {
    exchange(forward, rows_to_everyone_, 2);
    for (const Moment moment : {forward, backward}) exchange(moment, rows_to_everyone_, weight.columns);
  } else if (by_columns) {
    exchange(forward, rows_to_everyone_, weight.columns);
    if (use.passes_gradient_back) exchange(backward, rows_to_everyone_, weight.columns);
    for (const Moment moment : {forward, backward}) {
      if (plan.placements[parameter].paired == 0) exchange(moment, transposing_, weight.rows);
    }
  } else {
    for (const Moment moment : {forward, backward}) {
      exchange(moment, rows_to_everyone_, weight.rows);
      const bool fed = source >= 0 && plan.placements[source].paired != 0;
      if (!fed && (moment == forward || use.passes_gradient_back)) exchange(moment, transposing_, weight.columns);
    }
  }
}

std::vector<CostModel::Cost> CostModel::costs(const Plan& plan) const {
  std::vector<Cost> result(model_.size());
  for (std::size_t parameter = 0; parameter < model_.size(); ++parameter) result[parameter] = cost_of(plan, parameter);
  return result;
}

// New weights travel in the order of the parameters, and the next forward pass waits for each when it gets there. That
// is taken to mirror the backward pass.
double CostModel::wait_for_weights(std::span<const Cost> costs, double backward_begins) const {
  double needs_all = backward_begins;  // A layer that sends its input waits for every weight.
  for (std::size_t parameter = 0; parameter < costs.size(); ++parameter) {
    if (costs[parameter].sending[forward] > 0) needs_all = std::min(needs_all, profile_.uses[parameter].input_at);
  }
  double arrival = 0;
  double longest = 0;
  for (std::size_t parameter = 0; parameter < costs.size(); ++parameter) {
    if (costs[parameter].sending[after_update] == 0) continue;
    arrival += costs[parameter].sending[after_update];
    const double used_at =
        backward_begins * (1 - profile_.uses[parameter].gradient_at) / std::max(1e-9, 1 - backward_begins);
    longest = std::max(longest, arrival - std::min(used_at, needs_all) * passes_);
  }
  return longest;
}

double CostModel::seconds(std::span<const Cost> costs) const {
  const double core_per_link = far_ * link_rate_ * kSecondsPerByte * slowest_;
  const double messages = (workers_ - 1) * kSecondsPerMessage;
  double clock = 0;
  double link_free = 0;
  double before = 0;
  double credit = 0;  // Spared work that has not been taken off the clock yet.
  double first_gradient = 1;
  for (const Event& event : events_) {
    const Cost& cost = costs[event.parameter];
    if (event.moment == backward) first_gradient = std::min(first_gradient, event.at), credit += cost.spared;
    const double work = (event.at - std::exchange(before, event.at)) * passes_;
    clock += std::max(0.0, work - credit);
    credit = std::max(0.0, credit - work);
    const double sending = cost.sending[event.moment];
    if (sending > 0) link_free = std::max(link_free, clock) + sending;
    clock += sending * core_per_link + (sending > 0 ? far_ * messages * slowest_ : 0);
    if (const double exchanges = cost.exchanges[event.moment]; exchanges > 0) {
      clock = std::max(clock, link_free + exchanges * delay_ - cost.hidden) +
              exchanges * (kSecondsPerExchange + 2 * messages) * slowest_;
    }
  }
  clock = std::max(clock + std::max(0.0, (1 - before) * passes_ - credit), link_free) + delay_;

  double update = 0;
  double publishing = 0;
  for (const Cost& cost : costs) {
    update += cost.update + cost.sending[after_update] * core_per_link;
    publishing += cost.sending[after_update];
  }
  if (profile_.overlaps) publishing = wait_for_weights(costs, first_gradient);
  constexpr double kNotOverlapped = 0.15;  // Weights leave only once they are updated.
  return clock + std::max(update, publishing) + kNotOverlapped * std::min(update, publishing) +
         2 * messages * slowest_ + delay_ * (profile_.reveals ? 3 : 1);
}

double CostModel::rating(const Plan& plan) const {
  const std::vector<Cost> all = costs(plan);
  const std::vector<double> bytes = memory_of(all);
  // The limit is firm. To pass the budget by a twentieth, a plan must be half as fast again.
  constexpr double kUsableShare = 0.95;
  constexpr double kPastLimit = 1000;
  constexpr double kPastBudget = 10;
  double penalty = 0;
  for (std::size_t rank = 0; rank < bytes.size(); ++rank) {
    penalty = std::max({penalty, kPastLimit * (bytes[rank] / profile_.machines[rank].memory - kUsableShare),
                        kPastBudget * (bytes[rank] / budgets_[rank] - 1)});
  }
  return seconds(all) * (1 + penalty);
}

PlanSummary CostModel::summarise(const Plan& plan) const {
  const std::vector<Cost> all = costs(plan);
  PlanSummary summary{.workers = static_cast<int>(workers_),
                      .delay = delay_,
                      .bytes = to_everyone_.total * far_ * kBytesPerPair,
                      .seconds = seconds(all),
                      .seconds_alone = profile_.seconds};
  if (far_ > 0) summary.link_rate = std::ranges::min(profile_.machines, {}, &Machine::link_rate).link_rate;
  for (std::size_t parameter = 0; parameter < model_.size(); ++parameter) {
    const Cost& cost = all[parameter];
    summary.layers.push_back({.bytes = cost.bytes,
                              .seconds = std::accumulate(cost.sending.begin(), cost.sending.end(), cost.update),
                              .memory = cost.own_memory + cost.shared_memory * std::ranges::max(shares_)});
    summary.bytes += cost.bytes;
    summary.memory += summary.layers.back().memory;
    if (profile_.uses[parameter].gradient_at >= 0)
      summary.seconds_alone += model_[parameter].count() / profile_.update_rate;
  }
  return summary;
}

}  // namespace covey::plan
