#include "tuning/tuner.h"

#include "base/bytes.h"
#include "base/log.h"
#include "config/settings.h"
#include "group/on_rank.h"
#include "plan/cost.h"
#include "plan/layout.h"
#include "plan/planner.h"
#include "plan/shares.h"
#include "plan/words.h"
#include "tuning/survey.h"

namespace covey {
namespace {

template <class T>
std::vector<T> from_all(const Group& group, std::span<const T> own) {
  std::vector<T> all(own.size() * group.size());
  group.all_gather(std::as_bytes(own), std::as_writable_bytes(std::span(all)));
  return all;
}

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
      plans_(has_plan(config) && !config.is_resident &&
             (preset_of(config) != Preset::allreduce || worker.group.size() == 1) &&
             !plan::is_laid_out(worker.model, config)),
      profile_{.overlaps = config.overlap_forward,
               .may_choose = preset_of(config) != Preset::allreduce,
               .may_split = preset_of(config) == Preset::hybrid,
               .may_factor = plan::adds_gradients(config.combine),
               .shares = config.shares,
               .replicates = config.survives_losses} {
  worker.observer.watches = plans_;
  if (plan::is_laid_out(worker.model, config) && worker.group.rank() == 0 && worker.group.size() > 1)
    log(plan::in_one_line(summary({})));
}

bool Tuner::after_step(const Step& step) {
  if (!worker_.observer.watches) return false;
  const Report& own = step.reports[worker_.group.rank()];
  const double samples = own.rows > 0 ? own.rows : own.samples_seen;
  Watched other = {own.busy, samples, worker_.observer.uses()};
  if (++steps_ <= 2 || (samples > 0 && own.busy * quickest_.samples <= quickest_.busy * samples))
    std::swap(quickest_, other);
  for (std::size_t parameter = 0; parameter < other.uses.size(); ++parameter)
    add_exceptions(quickest_.uses[parameter], other.uses[parameter]);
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
  const auto stands_in = [](const Report& report) { return report.intent == Intent::finish; };
  if (steps_ < kWatchedSteps || std::ranges::any_of(step.reports, stands_in)) return false;

  worker_.observer.watches = false;
  worker_.arrivals.wait_for_all();
  gather_profile();
  const std::string answer = on_rank(worker_.group, 0, [&] { return choose_and_log(); });
  Reader reader(answer);
  plan::Plan plan = worker_.now().plan;
  for (double& share : plan.shares) share = reader.get<double>();
  for (plan::Placement& placement : plan.placements) placement = reader.get<plan::Placement>();
  normalise_shares(plan.shares, worker_.group.size());
  const auto is_unknown = [](const plan::Placement& placement) {
    return static_cast<std::size_t>(placement.choice) >= plan::kChoiceNames.size() || placement.axis != 0;
  };
  if (std::ranges::any_of(plan.placements, is_unknown)) fail("rank 0 sent an invalid plan");
  if (plan.shares != worker_.now().plan.shares || plan.placements != worker_.now().plan.placements)
    worker_.rearrange(std::move(plan), step.rules);
  return true;
}

void Tuner::gather_profile() {
  struct Own {
    plan::Machine machine;
    double busy, samples, product_rate, update_rate;
  };
  const Group& group = worker_.group;
  const std::array own = {Own{survey::measure_machine(group), quickest_.busy, quickest_.samples,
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

  std::vector<double> speeds(workers.size());
  std::ranges::transform(workers, speeds.begin(), [](const Own& worker) { return worker.samples / worker.busy; });
  const Own& fastest = workers[std::ranges::max_element(speeds) - speeds.begin()];
  survey::make_relative(speeds);
  profile_.product_rate = fastest.product_rate;
  constexpr double kUnmeasuredUpdateRate = 5e8;
  profile_.update_rate = fastest.update_rate > 1 ? fastest.update_rate : kUnmeasuredUpdateRate;
  for (std::size_t rank = 0; rank < workers.size(); ++rank) {
    plan::Machine& machine = profile_.machines.emplace_back(workers[rank].machine);
    machine.speed = speeds[rank];
    machine.batch_share = std::max(workers[rank].samples, 1e-9);
    profile_.seconds += workers[rank].busy * speeds[rank];
  }
  const double repeated = plan::fixed_seconds(worker_.model, profile_) * (group.size() - 1);
  profile_.seconds = std::max(profile_.seconds - repeated, fastest.busy);
}

std::string Tuner::choose_and_log() const {
  const plan::Plan plan = plan::choose(worker_.model, profile_);
  if (worker_.group.size() > 1) {
    const PlanSummary chosen = plan::summarise(worker_.model, plan, &profile_);
    log(plan::in_one_line(chosen));
    std::vector<std::string> names(chosen.slowing.size());
    std::ranges::transform(chosen.slowing, names.begin(), [&](int rank) { return worker_.communicator->name(rank); });
    if (!names.empty()) {
      log("the job would be faster without ", join(names), ": a step should take ",
          plan::milliseconds(chosen.seconds_without), " in place of ", plan::milliseconds(chosen.seconds));
    }
  }
  Writer answer;
  for (const double share : plan.shares) answer.put(share);
  for (const plan::Placement& placement : plan.placements) answer.put(placement);
  return answer.bytes();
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

PlanSummary Tuner::summary(const std::optional<Cluster>& what_if) const {
  if (!what_if) return summary_as_run();
  if (!plans_)
    fail("a prediction needs strategy auto or hybrid, no mesh or layout, and steps that do not run wholly on GPUs");
  if (profile_.machines.empty())
    fail("a prediction needs ", kWatchedSteps, " steps to measure; there have been ", steps_);
  const plan::Profile imagined = plan::imagine(profile_, *what_if);
  return plan::summarise(worker_.model, plan::choose(worker_.model, imagined), &imagined);
}

}  // namespace covey
