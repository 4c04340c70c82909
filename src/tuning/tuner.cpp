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

// One step or one worker is enough for these.
void add_exceptions(plan::Use& to, const plan::Use& from) {
  to.used_elsewhere |= from.used_elsewhere;
  to.is_read |= from.is_read;
}

// What the workers saw of one parameter, as one.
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

Tuner::Tuner(Worker& worker, const TrainingOptions& options, bool overlap_forward)
    : worker_(worker),
      plans_(has_plan(options) && !worker.is_resident &&
             (lower(options.strategy) != "allreduce" || worker.group.size() == 1) &&
             !plan::is_laid_out(worker.model, options)),
      profile_{.overlaps = overlap_forward,
               .may_choose = lower(options.strategy) != "allreduce",
               .may_split = plan::is_hybrid(options),
               .may_factor = plan::adds_gradients(options.combine),
               .shares = options.shares,
               .compression = options.compression} {
  worker.observer.watches = plans_;
  if (plan::is_laid_out(worker.model, options) && worker.group.rank() == 0 && worker.group.size() > 1)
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
    if (quickest_.uses[parameter].gradient_at >= 0)
      owned += worker_.model[parameter].count() * worker_.now().plan.shares[worker_.group.rank()];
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
    return placement.choice > plan::Choice::rows || placement.axis != 0;
  };
  if (std::ranges::any_of(plan.placements, is_unknown)) fail("rank 0 sent a plan that cannot be");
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

PlanSummary Tuner::summary(const std::optional<Cluster>& what_if) const {
  const bool measured = !profile_.machines.empty();
  if (!what_if) return plan::summarise(worker_.model, worker_.now().plan, measured ? &profile_ : nullptr);
  if (!plans_)
    fail(
        "only strategies auto and hybrid, with no mesh or layout and not on GPUs alone, measure what a prediction "
        "needs");
  if (!measured) fail("a prediction needs ", kWatchedSteps, " steps to measure; there have been ", steps_);
  const plan::Profile imagined = plan::imagine(profile_, *what_if);
  return plan::summarise(worker_.model, plan::choose(worker_.model, imagined), &imagined);
}

}  // namespace covey
