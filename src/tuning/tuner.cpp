#include "tuning/tuner.h"

#include <cmath>

#include "base/bytes.h"
#include "base/log.h"
#include "config/settings.h"
#include "group/on_rank.h"
#include "net/memory_pools.h"
#include "plan/cost.h"
#include "plan/layout.h"
#include "plan/planner.h"
#include "plan/shares.h"
#include "plan/words.h"
#include "tuning/prediction.h"
#include "tuning/survey.h"

namespace covey {
namespace {

using survey::from_all;

// These flags hold if any step or any worker has set them.
void add_exceptions(plan::Use& to, const plan::Use& from) {
  to.used_elsewhere |= from.used_elsewhere;
  to.is_read |= from.is_read;
}

// Merges one worker's observations of a parameter into those of all workers.
void merge(plan::Use& all, const plan::Use& one, std::size_t parameters) {
  all.rows += one.rows;
  all.touched += one.touched;
  all.passes_gradient_back |= one.passes_gradient_back;
  add_exceptions(all, one);
  if (one.gradient_at < 0 || all.gradient_at >= 0) return;
  all.calls = one.calls;
  all.work = one.work;
  all.input_at = one.input_at;
  all.gradient_at = one.gradient_at;
  all.feeds = one.feeds >= 0 && std::cmp_less(one.feeds, parameters) ? one.feeds : -1;
}

bool stands_in(const Report& report) { return report.intent == Intent::finish; }

struct Timing {
  double busy;
  double samples;
};

// Sets the machines' speeds and shares, and the time of the passes, from each worker's time for its samples.
void set_speeds(plan::Profile& profile, const plan::Model& model, std::span<const Timing> timings) {
  std::vector<double> speeds(timings.size());
  std::ranges::transform(timings, speeds.begin(), [](const Timing& timing) { return timing.samples / timing.busy; });
  const Timing& fastest = timings[std::ranges::max_element(speeds) - speeds.begin()];
  survey::make_relative(speeds);
  profile.seconds = 0;
  for (std::size_t rank = 0; rank < timings.size(); ++rank) {
    profile.machines[rank].speed = speeds[rank];
    profile.machines[rank].batch_share = std::max(timings[rank].samples, 1e-9);
    profile.seconds += timings[rank].busy * speeds[rank];
  }
  const double repeated = plan::fixed_seconds(model, profile) * static_cast<double>(timings.size() - 1);
  profile.seconds = std::max(profile.seconds - repeated, fastest.busy);
}

// The workers have measured their memory without the arena, but with the rest of what the present plan gives them.
void leave_out_model_memory(plan::Profile& profile, const plan::Model& model, const plan::Plan& present) {
  double in_arena = 0;
  for (std::size_t parameter = 0; parameter < model.size(); ++parameter)
    in_arena += model[parameter].bytes() * (plan::writes_gradient(profile, present, parameter) ? 2 : 1);
  const std::vector<double> lasting = plan::CostModel(model, profile, present.shares).lasting_memory(present);
  for (std::size_t rank = 0; rank < lasting.size(); ++rank) {
    double& other = profile.machines[rank].other_memory;
    other = std::max(1.0, other - (lasting[rank] - in_arena));
  }
}

}  // namespace

plan::Plan first_plan(const Group& group, const ModelDescription& description, const TrainingOptions& options) {
  const plan::Model model = as_matrices(description);
  plan::Plan first = plan::lay_out(model, options, group.size());
  // Reducers return the sum to every worker, and each updates the whole.
  if (preset_of(options) == Preset::reduction_server && group.size() > 1)
    std::ranges::fill(first.placements, plan::Placement{plan::Choice::mirrored});
  // Hogwild is bound by memory. From factors, a wide layer's gradient goes into the update without ever being written.
  for (std::size_t parameter = 0; preset_of(options) == Preset::hogwild && parameter < model.size(); ++parameter) {
    const plan::Weight& weight = model[parameter];
    if (weight.kind == plan::Weight::Kind::linear && !weight.tied && weight.bytes() >= kMiB)
      first.place(model, parameter, {plan::Choice::factors});
  }
  if (!first.splits_any() || !options.shares.empty()) return first;
  double bytes = 0;
  for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
    const plan::Placement& placement = first.placements[parameter];
    if (plan::splits(placement.choice))
      bytes += model[parameter].bytes() * group.size() / first.mesh.size(placement.axis);
  }
  first.shares = survey::shares_for_split_layers(group, std::max<std::size_t>(1, description.threads), bytes);
  return first;
}

Tuner::Tuner(Worker& worker, const LocalGradients& gradients, const Configuration& config)
    : worker_(worker),
      gradients_(gradients),
      config_(config),
      plans_(has_plan(config) && !config.is_resident &&
             (preset_of(config) != Preset::allreduce || worker.group.size() == 1) &&
             !plan::is_laid_out(worker.model, config)),
      freedoms_{.overlaps = config.overlap_forward,
                .may_choose = preset_of(config) != Preset::allreduce,
                .may_split = preset_of(config) == Preset::hybrid,
                .may_factor = plan::adds_gradients(config.combine),
                .shares = config.shares,
                .replicates = config.survives_losses},
      profile_(freedoms_) {
  worker.observer.watches = plans_;
  if (plan::is_laid_out(worker.model, config) && worker.group.rank() == 0 && worker.group.size() > 1)
    log(plan::in_one_line(summary({})));
}

bool Tuner::after_step(const Step& step) {
  if (!worker_.observer.watches) return review(step);
  const Report& own = step.reports[worker_.group.rank()];
  const double samples = own.rows > 0 ? own.rows : own.samples_seen;
  Watched other = {own.busy, samples, worker_.observer.uses()};
  if (++steps_ <= 2 || (samples > 0 && own.busy * quickest_.samples <= quickest_.busy * samples))
    std::swap(quickest_, other);
  for (std::size_t parameter = 0; parameter < other.uses.size(); ++parameter)
    add_exceptions(quickest_.uses[parameter], other.uses[parameter]);
  if (steps_ == 1) peak_before_ = net::Residence::now().peak;
  double rows = 0;
  for (const Report& report : step.reports) rows += report.rows;
  profile_.rows = std::max(profile_.rows, rows);
  profile_.reveals |= step.revealed;
  profile_.batch = step.batch;
  profile_.state_slots = 0;
  double owned = 1;
  for (std::size_t parameter = 0; parameter < step.rules.size(); ++parameter) {
    const auto names = state_names(step.rules[parameter]);
    profile_.state_slots = std::max<double>(profile_.state_slots, std::ssize(names) - std::ranges::count(names, ""));
    const bool is_dealt = !profile_.replicates && worker_.now().holding(parameter).kind == Holding::Kind::sliced;
    if (quickest_.uses[parameter].gradient_at >= 0)
      owned += worker_.model[parameter].count() * (is_dealt ? worker_.now().plan.shares[worker_.group.rank()] : 1);
  }
  if (step.update_seconds > 0) profile_.update_rate = std::max(profile_.update_rate, owned / step.update_seconds);
  if (steps_ < kWatchedSteps || std::ranges::any_of(step.reports, stands_in)) return false;

  worker_.observer.watches = false;
  worker_.arrivals.wait_for_all();
  gather_profile();
  const auto choose = [&] {
    plan::Plan plan = plan::choose(worker_.model, profile_);
    log_plan(plan);
    warn_of_memory(plan);
    return plan;
  };
  adopt(choose, step.rules);
  // A split layer stays split, since the adapters cannot hand it back to the framework.
  if (profile_.spans_hosts() && !worker_.now().plan.splits_any()) monitor_.emplace(worker_.group);
  return true;
}

// Collective. Rank 0 chooses. Returns true if that is not the present plan.
bool Tuner::adopt(const std::function<plan::Plan()>& choose, std::span<const Rule> rules) {
  const std::string answer = on_rank(worker_.group, 0, [&] {
    const plan::Plan chosen = choose();
    Writer writer;
    for (const double share : chosen.shares) writer.put(share);
    for (const plan::Placement& placement : chosen.placements) writer.put(placement);
    return writer.bytes();
  });
  Reader reader(answer);
  plan::Plan plan = worker_.now().plan;
  plan.pipelines.clear();
  for (double& share : plan.shares) share = reader.get<double>();
  for (plan::Placement& placement : plan.placements) placement = reader.get<plan::Placement>();
  normalise_shares(plan.shares, worker_.group.size());
  const auto is_unknown = [](const plan::Placement& placement) {
    return static_cast<std::size_t>(placement.choice) >= plan::kChoiceNames.size() || placement.axis != 0;
  };
  if (std::ranges::any_of(plan.placements, is_unknown)) fail("rank 0 sent an invalid plan");
  if (plan.shares == worker_.now().plan.shares && plan.placements == worker_.now().plan.placements) return false;
  worker_.rearrange(std::move(plan), rules);
  for (std::size_t parameter = 0; parameter < profile_.uses.size(); ++parameter)
    worker_.is_gradient_spare[parameter] = !plan::writes_gradient(profile_, worker_.now().plan, parameter);
  return true;
}

bool Tuner::review(const Step& step) {
  constexpr double kLeastGain = 1.1;
  if (!monitor_ || std::ranges::any_of(step.reports, stands_in)) return false;
  const Report& own = step.reports[worker_.group.rank()];
  const auto readings = monitor_->add(own.busy, own.rows > 0 ? own.rows : own.samples_seen, HUGE_VAL);
  if (!readings) return false;

  std::vector<Timing> timings;
  for (const Monitor::Reading& reading : *readings) timings.push_back({reading.work, reading.rows});
  profile_.batch = step.batch;
  set_speeds(profile_, worker_.model, timings);
  const auto rating_of = [&](const plan::Plan& plan) {
    return plan::CostModel(worker_.model, profile_, plan.shares).rating(plan);
  };
  const plan::Plan& present = worker_.now().plan;
  worker_.arrivals.wait_for_all();
  survey::measure_again_if_wrong(worker_.group, profile_.machines,
                                 plan::CostModel(worker_.model, profile_, present.shares).seconds(present),
                                 Monitor::seconds_of(*readings));
  const auto choose = [&] {
    plan::Profile unsplit = profile_;
    unsplit.may_split = false;
    plan::Plan best = plan::choose(worker_.model, unsplit);
    if (rating_of(best) * kLeastGain > rating_of(present)) return present;
    log("the workers or links are not as the plan assumed, so the job plans again");
    log_plan(best);
    return best;
  };
  const bool has_new_plan = adopt(choose, step.rules);
  if (monitor_) monitor_->end_review(has_new_plan);
  return has_new_plan;
}

void Tuner::pause() {
  worker_.observer.watches = false;
  monitor_.reset();
}

void Tuner::start_from(plan::Profile estimate, std::span<const Rule> rules) {
  estimate.may_split = false;
  adopt([&] { return plan::choose(worker_.model, estimate); }, rules);
  monitor_.reset();
  steps_ = 0;
  quickest_ = {};
  profile_ = freedoms_;
  worker_.observer.watches = plans_;
  worker_.observer.begin_step();
}

// Collective. The passes need what the process has at its peak and can give back between two steps.
plan::Machine Tuner::measure_machine() const {
  const net::Residence before = net::Residence::now();
  net::trim_heap();
  const net::Residence after = net::Residence::now();
  plan::Machine machine = survey::measure_machine(worker_.group, after.anonymous + after.shared);
  machine.passes_memory = std::max(0.0, (before.peak > peak_before_ ? before.peak : before.all) - after.all);
  machine.other_memory = after.all - after.shared;
  return machine;
}

void Tuner::warn_of_memory(const plan::Plan& plan) const {
  const std::vector<double> needs = plan::CostModel(worker_.model, profile_, plan.shares).memory(plan);
  for (std::size_t rank = 0; rank < needs.size(); ++rank) {
    if (needs[rank] <= profile_.machines[rank].memory) continue;
    return log(worker_.communicator->name(static_cast<int>(rank)), " needs about ", plan::amount(needs[rank]),
               " under the plan that fits best, and may have ", plan::amount(profile_.machines[rank].memory),
               "; use a smaller batch, more workers or a pipeline");
  }
}

void Tuner::gather_profile() {
  struct Own {
    plan::Machine machine;
    double busy, samples, product_rate, update_rate;
  };
  const Group& group = worker_.group;
  const std::array own = {Own{measure_machine(), quickest_.busy, quickest_.samples,
                              survey::product_rate(worker_.threads, 8e-3, true), profile_.update_rate}};
  for (plan::Use& use : quickest_.uses) {
    use.input_at = std::min(1.0, use.input_at / quickest_.busy);
    if (use.gradient_at >= 0) use.gradient_at = std::min(1.0, use.gradient_at / quickest_.busy);
  }
  const auto workers = from_all<Own>(group, own);
  const auto uses = from_all<plan::Use>(group, quickest_.uses);
  profile_.uses.resize(quickest_.uses.size());
  for (std::size_t index = 0; index < uses.size(); ++index)
    merge(profile_.uses[index % profile_.uses.size()], uses[index], profile_.uses.size());

  std::vector<Timing> timings;
  for (const Own& worker : workers) {
    profile_.machines.push_back(worker.machine);
    timings.push_back({worker.busy, worker.samples});
  }
  const Own& fastest = *std::ranges::max_element(workers, {}, [](const Own& one) { return one.samples / one.busy; });
  profile_.product_rate = fastest.product_rate;
  profile_.update_rate = fastest.update_rate > 1 ? fastest.update_rate : plan::kUnmeasuredUpdateRate;
  set_speeds(profile_, worker_.model, timings);
  leave_out_model_memory(profile_, worker_.model, worker_.now().plan);
}

void Tuner::log_plan(const plan::Plan& plan) const {
  if (worker_.group.size() == 1) return;
  const PlanSummary chosen = plan::summarise(worker_.model, plan, &profile_);
  log(plan::in_one_line(chosen));
  std::vector<std::string> names(chosen.slowing.size());
  std::ranges::transform(chosen.slowing, names.begin(), [&](int rank) { return worker_.communicator->name(rank); });
  if (names.empty()) return;
  log("the job would be faster without ", join(names), ": a step should take ",
      plan::milliseconds(chosen.seconds_without), " in place of ", plan::milliseconds(chosen.seconds));
}

// A layer whose passes the framework has kept to itself, as under autocast, sends its whole gradient in place of
// factors.
PlanSummary Tuner::summary_as_run() const {
  plan::Model model = worker_.model;
  plan::Plan plan = worker_.now().plan;
  for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
    plan::Choice& choice = plan.placements[parameter].choice;
    if (!plan::sends_factors(choice) || !(gradients_.came_whole(parameter) || worker_.gpu)) continue;
    choice = choice == plan::Choice::factors ? plan::Choice::mirrored : plan::Choice::gradient;
    model[parameter].compressed.reset();
  }
  return plan::summarise(model, plan, profile_.machines.empty() ? nullptr : &profile_);
}

PlanSummary Tuner::summary(const plan::WhatIf& what_if) const {
  if (!what_if.changes_anything()) return summary_as_run();
  if (!plans_)
    fail("a prediction needs strategy auto or hybrid, no mesh or layout, and steps that do not run wholly on GPUs");
  if (profile_.machines.empty())
    fail("a prediction needs ", kWatchedSteps, " steps to measure; there have been ", steps_);
  return predict_data_parallel(worker_, config_, profile_, what_if);
}

}  // namespace covey
