#include "pipeline/stage_planner.h"

#include <cmath>
#include <numeric>

#include "base/bytes.h"
#include "base/log.h"
#include "group/on_rank.h"
#include "net/memory_pools.h"
#include "pipeline/partition.h"
#include "pipeline/words.h"
#include "plan/cost.h"
#include "plan/planner.h"
#include "plan/words.h"
#include "tuning/prediction.h"
#include "tuning/survey.h"

namespace covey::pipeline {
namespace {

// Data parallelism hides its traffic less well than its model assumes, and so must win by this much.
constexpr double kLeastGainForDataParallel = 1.1;
constexpr double kLeastGainToMove = 1.08;
// Moving weights and their state must pay off within this many steps, or as many as the job has taken.
constexpr double kStepsToPayOff = 100;
// An idle worker's speed and link do not show in the steps' times, so they are measured this often.
constexpr double kSecondsBetweenProbes = 120;
constexpr double kProbeSeconds = 0.15;

std::vector<std::vector<int>> pipelines_of(const std::string& text, int workers) {
  std::vector<std::vector<int>> pipelines;
  if (text.empty()) return pipelines;
  const plan::Mesh mesh(text, workers);
  const int axis = mesh.axis_named(plan::Mesh::kPipelineAxis);
  if (mesh.size(axis) > kMaxStages) fail("mesh '", text, "' has more than ", kMaxStages, " stages");
  for (int rank = 0; rank < workers; ++rank) {
    if (mesh.coordinate(axis, rank) == 0) pipelines.push_back(mesh.line(axis, rank));
  }
  return pipelines;
}

std::string encode(const std::optional<Stages>& stages) {
  if (!stages) return "";
  Writer writer;
  writer.put(stages->micro_batches).put(stages->limits).put<std::uint8_t>(stages->gathers_rows);
  writer.put(stages->pipelines.size()).put(stages->pipelines[0].size());
  for (const std::vector<int>& ranks : stages->pipelines) {
    for (const int rank : ranks) writer.put(rank);
  }
  for (const int stage : stages->of_unit) writer.put(stage);
  return writer.bytes();
}

std::optional<Stages> decode(std::string_view text, const Workload& workload) {
  if (text.empty()) return std::nullopt;
  Reader reader(text);
  const auto below = [&]<class T>(T end, T least) {
    const T value = reader.get<T>();
    if (value < least || value >= end) fail("rank 0 sent an invalid pipeline");
    return value;
  };
  const std::size_t workers = workload.machines.size();
  Stages stages{
      .micro_batches = below(1024, 1), .limits = reader.get<Limits>(), .gathers_rows = reader.get<std::uint8_t>() != 0};
  stages.pipelines.resize(below(workers + 1, std::size_t{1}));
  const std::size_t count = below(workers + 1, std::size_t{1});
  for (std::vector<int>& ranks : stages.pipelines) {
    while (ranks.size() < count) ranks.push_back(below(static_cast<int>(workers), 0));
  }
  while (stages.of_unit.size() < workload.units.size()) stages.of_unit.push_back(below(static_cast<int>(count), 0));
  return stages;
}

}  // namespace

StagePlanner::StagePlanner(Worker& worker, const LocalGradients& gradients, Tuner& tuner, const Configuration& config,
                           const std::vector<Rule>& rules)
    : worker_(worker),
      gradients_(gradients),
      tuner_(tuner),
      config_(config),
      rules_(rules),
      is_asked_for_(preset_of(config) == Preset::pipeline) {
  workload_.fixed_pipelines = pipelines_of(config.pipeline_mesh, worker.group.size());
}

// Within one host, data parallelism has no link to wait for, and keeps runs repeatable.
bool StagePlanner::awaits_rehearsal() const {
  return config_.may_pipeline && !has_decided_ && worker_.group.size() > 1 && !worker_.now().plan.splits_any() &&
         (is_asked_for_ || worker_.communicator->topology().island_count() > 1);
}

bool StagePlanner::declines(const std::string& reason) {
  const std::vector<std::uint8_t> objects = survey::one_from_each<std::uint8_t>(worker_.group, reason.empty() ? 0 : 1);
  const int first = static_cast<int>(std::ranges::find(objects, 1) - objects.begin());
  if (first == worker_.group.size()) return false;
  const std::string text = on_rank(worker_.group, first, [&] { return reason; });
  config_.notices->log_once("the job gets no pipeline, since " + text);
  return has_decided_ = true;
}

// Collective. Fills in the workload, apart from its times and speeds.
void StagePlanner::describe(const Rehearsal& rehearsal, double held) {
  const plan::Model& model = worker_.model;
  if (rehearsal.units.size() < 2 || rehearsal.uses.size() != model.size()) fail("a rehearsal does not fit its model");
  workload_.units = rehearsal.units;
  uses_ = rehearsal.uses;
  std::vector<Unit*> unit_of(model.size(), workload_.units.data());
  for (Unit& unit : workload_.units) {
    for (const std::size_t parameter : unit.parameters) unit_of.at(parameter) = &unit;
  }
  workload_.state_slots = 0;
  for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
    uses_[parameter].feeds = worker_.observer.use(parameter).feeds;
    const double trained = uses_[parameter].is_trained ? 1 : 0;
    unit_of[parameter]->weight_bytes += model[parameter].bytes();
    unit_of[parameter]->trained_bytes += trained * model[parameter].bytes();
    unit_of[parameter]->trained_weights += trained * model[parameter].count();
    const auto names = state_names(rules_[parameter]);
    workload_.state_slots = std::max<double>(workload_.state_slots, std::ssize(names) - std::ranges::count(names, ""));
  }
  workload_.rows = rehearsal.rows;
  workload_.row_bytes = rehearsal.row_bytes;
  workload_.couples_rows = rehearsal.couples_rows;
  workload_.machines = survey::one_from_each(worker_.group, survey::measure_machine(worker_.group, held));
}

void StagePlanner::set_speeds(std::vector<double> speeds) {
  if (!config_.shares.empty()) {
    const double most = std::ranges::max(config_.shares);
    std::ranges::transform(config_.shares, speeds.begin(), [&](double share) { return std::max(share / most, 1e-6); });
  } else if (worker_.communicator->topology().island_count() == 1) {
    std::ranges::fill(speeds, 1);
  } else {
    survey::make_relative(speeds);
  }
  for (std::size_t rank = 0; rank < speeds.size(); ++rank) workload_.machines[rank].speed = speeds[rank];
}

void StagePlanner::plan(const Rehearsal& rehearsal) {
  struct Timing {
    double seconds, seconds_of_one, product_rate;
  };
  has_decided_ = workload_.keeps_all_weights = true;
  net::trim_heap();
  const net::Residence held = net::Residence::now();
  describe(rehearsal, held.anonymous + held.shared);
  const std::vector<double> beside_arena = survey::one_from_each(worker_.group, held.all - held.shared);
  for (std::size_t rank = 0; rank < beside_arena.size(); ++rank)
    workload_.machines[rank].memory = std::max(1.0, workload_.machines[rank].memory - beside_arena[rank]);
  const auto timings = survey::one_from_each(worker_.group, Timing{rehearsal.seconds, rehearsal.seconds_of_one,
                                                                   survey::product_rate(worker_.threads, 8e-3, true)});
  const Timing fastest = std::ranges::min(timings, {}, &Timing::seconds);
  std::vector<double> speeds(timings.size());
  std::ranges::transform(timings, speeds.begin(), [](const Timing& timing) { return 1 / timing.seconds; });
  set_speeds(std::move(speeds));
  product_rate_ = fastest.product_rate;

  // The two times lie on a line, whose value for no rows is the overhead.
  const double rows = rehearsal.rehearsed_rows;
  double one_over_all = 0;
  for (const Timing& timing : timings) one_over_all += timing.seconds_of_one / timing.seconds / std::ssize(timings);
  // Noise can hide a small overhead, but a pass takes at least the time to read and repack its weights.
  constexpr double kWeightBytesASecond = 4e9;
  double reading = 0;
  for (const Unit& unit : workload_.units) reading += unit.is_movable ? unit.weight_bytes / kWeightBytesASecond : 0;
  const double least_share = reading / fastest.seconds;
  one_over_all = std::min(std::max(one_over_all, least_share + (1 - least_share) / rows), 0.95);
  workload_.overhead_rows = rows > 1 ? (one_over_all * rows - 1) / (1 - one_over_all) : 0;
  double total = 0;
  for (const Unit& unit : workload_.units) total += unit.seconds;
  for (Unit& unit : workload_.units) unit.seconds *= fastest.seconds / total / (rows + workload_.overhead_rows);

  adopt(agree_on([&] {
    if (!rehearsal.obstacle.empty()) log(rehearsal.obstacle);
    const Choice choice = choose(workload_);
    if (choice.stages) log_stages(*choice.stages);
    if (!choice.stages && is_asked_for_)
      log("strategy pipeline runs as auto, since the model cannot be cut into stages");
    return choice.stages;
  }));
  if (workload_.machines.size() > 1 && config_.shares.empty() && worker_.communicator->topology().island_count() > 1)
    monitor_.emplace(worker_.group);
}

void StagePlanner::plan_for_memory(Rehearsal sizes) {
  // Activations and the framework's own needs are not known yet.
  constexpr double kUsableShare = 0.85;
  sizes.rows = 4.0 * worker_.group.size();
  describe(sizes, 0);
  const double free = survey::memory_to_spare(workload_.machines[worker_.group.rank()].memory);
  const std::vector<double> memories = survey::one_from_each(worker_.group, kUsableShare * free);
  for (std::size_t rank = 0; rank < memories.size(); ++rank) workload_.machines[rank].memory = memories[rank];
  // A forward pass takes two operations for each weight and row.
  for (Unit& unit : workload_.units) unit.seconds *= 2 / 1e10;

  const auto alone = [&](int rank) {
    return simulate(workload_, {.pipelines = {{rank}}, .of_unit = std::vector<int>(workload_.units.size())});
  };
  const int smallest = static_cast<int>(std::ranges::min_element(memories) - memories.begin());
  const double needed = alone(smallest).memory[0];
  if (needed <= memories[smallest]) return worker_.use_huge_pages();

  has_decided_ = is_too_large_ = true;
  set_speeds(survey::one_from_each(worker_.group, survey::product_rate(worker_.threads, kProbeSeconds, false)));
  adopt(agree_on([&] {
    std::vector<std::string> amounts(memories.size());
    std::ranges::transform(memories, amounts.begin(), plan::amount);
    const std::string figures =
        cat("the model needs ", plan::amount(needed),
            " for its weights, gradients and optimizer state, and the workers can spare ", join(amounts));
    if (!config_.may_pipeline || !config_.stages_parameters || config_.survives_losses) {
      fail(figures,
           "; to divide it among them, use strategy auto or pipeline with SGD, Adam, AdamW, Adagrad or RMSprop, and no "
           "--min");
    }
    const std::optional<Stages> stages = partition(workload_, true);
    if (!stages) fail(figures, "; it has too few blocks for the mesh's stages");
    const Prediction prediction = simulate(workload_, *stages);
    if (prediction.overflow > 0) {
      std::vector<std::string> parts(prediction.memory.size());
      std::ranges::transform(prediction.memory, parts.begin(), plan::amount);
      fail(figures, "; the best cut into stages needs ", join(parts), ", so add workers or memory, or freeze layers");
    }
    log_stages(*stages);
    return stages;
  }));
  for (std::size_t parameter = 0; parameter < worker_.arena.size(); ++parameter)
    worker_.now().staged.release(parameter);
}

plan::Profile StagePlanner::data_parallel_profile(const Workload& workload) const {
  plan::Profile profile = tuner_.freedoms();
  profile.machines = workload.machines;
  const double fastest = std::ranges::max(workload.machines, {}, &plan::Machine::speed).speed;
  double activations = 0;
  for (const Unit& unit : workload.units) activations += unit.activation_bytes * workload.rows;
  for (plan::Machine& machine : profile.machines) {
    machine.batch_share = machine.speed /= fastest;
    machine.passes_memory = activations / static_cast<double>(profile.machines.size());
  }
  profile.rows = workload.rows;
  profile.seconds = seconds_of_passes(workload, workload.rows) / fastest;
  profile.product_rate = product_rate_;
  profile.update_rate = plan::kUnmeasuredUpdateRate;
  profile.state_slots = workload.state_slots;
  for (std::size_t parameter = 0; parameter < uses_.size(); ++parameter) {
    const Rehearsal::Use& use = uses_[parameter];
    const double rows = use.rows * workload.rows;
    // The forward pass takes a third of the time, and the backward pass goes through it in reverse.
    profile.uses.push_back({.rows = rows,
                            .touched = rows,
                            .calls = worker_.model[parameter].kind == plan::Weight::Kind::other ? 0 : use.calls,
                            .input_at = use.at / 3,
                            .gradient_at = use.is_trained ? 1 - 2 * use.at / 3 : -1,
                            .feeds = use.feeds,
                            .passes_gradient_back = use.at > 0,
                            .used_elsewhere = worker_.model[parameter].tied});
  }
  return profile;
}

double StagePlanner::data_parallel_seconds(const Workload& workload) const {
  const plan::Profile profile = data_parallel_profile(workload);
  const plan::Plan plan = plan::choose(worker_.model, profile);
  return plan::CostModel(worker_.model, profile, plan.shares).rating(plan);
}

StagePlanner::Choice StagePlanner::choose(const Workload& workload) const {
  return choose(workload, is_asked_for_, [&] { return data_parallel_seconds(workload); });
}

StagePlanner::Choice StagePlanner::choose(const Workload& workload, bool is_asked_for,
                                          const std::function<double()>& data_parallel_seconds) const {
  Choice choice{partition(workload, is_asked_for), HUGE_VAL};
  if (choice.stages) choice.seconds = rating(workload, *choice.stages);
  const bool is_cut = choice.stages && choice.stages->pipelines[0].size() > 1;
  // An elastic job's workers have the optimizer's whole state only until they are staged.
  if (choice.stages && ((is_asked_for && is_cut) || (config_.survives_losses && stages_))) return choice;
  const double seconds = data_parallel_seconds();
  const bool is_better = seconds * kLeastGainForDataParallel < choice.seconds;
  return is_better || !config_.stages_parameters ? Choice{std::nullopt, seconds} : choice;
}

std::optional<Stages> StagePlanner::agree_on(const std::function<std::optional<Stages>()>& choose) const {
  return decode(on_rank(worker_.group, 0, [&] { return encode(choose()); }), workload_);
}

plan::Plan StagePlanner::plan_of(const Workload& workload, const Stages& stages) const {
  const int workers = static_cast<int>(workload.machines.size());
  plan::Plan plan{{"", workers}, std::vector(workers, 1.0 / workers), {}, stages.pipelines};
  plan.placements.assign(worker_.model.size(), {plan::Choice::stage});
  for (std::size_t index = 0; index < workload.units.size(); ++index) {
    for (const std::size_t parameter : workload.units[index].parameters)
      plan.placements[parameter].stage = static_cast<std::uint8_t>(stages.of_unit[index]);
  }
  // Stages that wait for each other do better to fill those waits with their weight gradients.
  const bool is_alone = stages.pipelines.size() == 1 && stages.pipelines[0].size() == 1;
  const plan::Profile profile = data_parallel_profile(workload);
  for (std::size_t parameter = 0; parameter < uses_.size() && is_alone; ++parameter) {
    plan.placements[parameter].keeps_factors =
        worker_.model[parameter].kind == plan::Weight::Kind::linear &&
        plan::gains_from_factors_within_a_host(worker_.model, profile, parameter);
  }
  return plan;
}

void StagePlanner::adopt(std::optional<Stages> stages) {
  stages_ = std::move(stages);
  if (!stages_) return tuner_.start_from(data_parallel_profile(workload_), rules_);
  tuner_.pause();
  if (!config_.stages_parameters) return;
  constexpr double kSpareShare = 0.03;
  plan::Plan plan = plan_of(workload_, *stages_);
  const double rate = std::ranges::min(workload_.machines, {}, &plan::Machine::link_rate).link_rate;
  std::array spare = {kSpareShare * simulate(workload_, *stages_).seconds *
                      (rate > 0 ? rate : plan::kSharedMemoryRate)};
  worker_.group.broadcast(spare);
  plan.spare_bytes = spare[0];
  worker_.rearrange(std::move(plan), rules_);
  for (std::size_t parameter = 0; parameter < worker_.arena.size(); ++parameter) {
    const bool is_held = worker_.now().holding(parameter).is_held_by(worker_.group.rank());
    worker_.is_gradient_spare[parameter] = !is_held && gradients_.exists(parameter);
    if (!is_held && !gradients_.exists(parameter)) worker_.release_gradient(parameter);
  }
}

// Collective. Each worker's speed becomes the work that the plan predicts for it over the time that it took.
void StagePlanner::learn_speeds(std::span<const Monitor::Reading> readings) {
  workload_.rows = 0;
  for (const Monitor::Reading& reading : readings) workload_.rows += reading.rows;
  std::vector<double> speeds(readings.size());
  if (stages_) {
    const std::vector<double> work = simulate(workload_, *stages_).work;
    for (const std::vector<int>& ranks : stages_->pipelines) {
      for (std::size_t stage = 0; stage < ranks.size(); ++stage) speeds[ranks[stage]] = work[stage];
    }
  }
  for (std::size_t rank = 0; rank < readings.size(); ++rank) {
    if (!stages_ && readings[rank].rows > 0) speeds[rank] = seconds_of_passes(workload_, readings[rank].rows);
    speeds[rank] /= std::max(readings[rank].work, 1e-9);
  }
  if (std::ranges::count(speeds, 0) > 0) {
    const auto rates =
        survey::one_from_each(worker_.group, survey::product_rate(worker_.threads, kProbeSeconds, false));
    const std::size_t busiest = std::ranges::max_element(readings, {}, &Monitor::Reading::work) - readings.begin();
    for (std::size_t rank = 0; rank < speeds.size(); ++rank) {
      if (speeds[rank] == 0) speeds[rank] = std::max(speeds[busiest], 1e-9) * rates[rank] / rates[busiest];
    }
  }
  const double fastest = std::ranges::max(speeds);
  for (Unit& unit : workload_.units) unit.seconds /= fastest;
  for (std::size_t rank = 0; rank < speeds.size(); ++rank) workload_.machines[rank].speed = speeds[rank] / fastest;
}

bool StagePlanner::pays_to_move(const Choice& choice, double seconds_now) const {
  const auto holder = [](const std::optional<Stages>& stages, std::size_t unit) {
    return stages ? stages->pipelines[0][stages->of_unit[unit]] : -1;
  };
  double bytes = 0;
  for (std::size_t index = 0; index < workload_.units.size(); ++index) {
    if (holder(stages_, index) != holder(choice.stages, index))
      bytes += workload_.units[index].trained_bytes * (1 + workload_.state_slots);
  }
  const double moving = bytes / std::ranges::min(workload_.machines, {}, &plan::Machine::link_rate).link_rate;
  return choice.seconds * kLeastGainToMove < seconds_now &&
         (seconds_now - choice.seconds) * std::max(kStepsToPayOff, steps_) > moving;
}

bool StagePlanner::after_step(double work, double rows) {
  // A split layer stays split, since the adapters cannot hand it back to the framework.
  if (!monitor_ || worker_.now().plan.splits_any()) return false;
  ++steps_;
  const bool has_idle = stages_ && !idle_ranks(workload_, *stages_).empty();
  const auto readings = monitor_->add(work, rows, has_idle ? kSecondsBetweenProbes : HUGE_VAL);
  if (!readings) return false;
  // Steps that did not call forward_backward() tell nothing.
  if (std::ranges::max(*readings, {}, &Monitor::Reading::rows).rows == 0) return monitor_->end_review(false), false;
  learn_speeds(*readings);
  const double measured = Monitor::seconds_of(*readings);
  const auto predict = [&] { return stages_ ? rating(workload_, *stages_) : data_parallel_seconds(workload_); };
  const bool is_probe_due = has_idle && (steps_ - probed_at_) * measured > kSecondsBetweenProbes / 2;
  probed_at_ = is_probe_due ? steps_ : probed_at_;
  worker_.arrivals.wait_for_all();
  survey::measure_again_if_wrong(worker_.group, workload_.machines, is_probe_due ? 0 : predict(), measured);
  std::optional<Stages> next = agree_on([&] {
    const Choice choice = choose(workload_);
    if ((!choice.stages && !stages_) || !pays_to_move(choice, stages_ ? predict() : std::max(predict(), measured)))
      return stages_;
    log("the workers or links are not as the plan assumed, so the job plans again");
    if (choice.stages) log_stages(*choice.stages);
    return choice.stages;
  });
  const bool is_new = encode(next) != encode(stages_);
  if (is_new) adopt(std::move(next));
  if (monitor_) monitor_->end_review(is_new);
  return is_new;
}

std::vector<double> StagePlanner::wanted_shares() const {
  if (!stages_) return {};
  std::vector<double> shares(worker_.group.size(), stages_->gathers_rows ? 0 : 1);
  for (const std::vector<int>& ranks : stages_->pipelines) shares[ranks[0]] = 1;
  return shares;
}

PlanSummary StagePlanner::summarise(const Workload& workload, const Stages& stages) const {
  PlanSummary summary = plan::summarise(worker_.model, plan_of(workload, stages), nullptr);
  const Prediction prediction = simulate(workload, stages);
  for (std::size_t parameter = 0; parameter < uses_.size(); ++parameter) {
    const plan::Weight& weight = worker_.model[parameter];
    const double trained = uses_[parameter].is_trained ? 1 : 0;
    summary.layers[parameter].seconds = trained * weight.count() / plan::kUnmeasuredUpdateRate;
    summary.layers[parameter].memory = weight.bytes() * (1 + trained * (1 + workload.state_slots));
  }
  summary.link_rate = std::ranges::min(workload.machines, {}, &plan::Machine::link_rate).link_rate;
  summary.delay = std::ranges::max(workload.machines, {}, &plan::Machine::delay).delay;
  summary.idle = idle_ranks(workload, stages);
  summary.batch_size = is_too_large_ ? 0 : workload.rows;
  summary.bytes = prediction.bytes;
  summary.seconds = prediction.seconds;
  summary.memory = std::ranges::max(prediction.memory);
  Workload alone = workload;
  alone.machines = {std::ranges::max(workload.machines, {}, &plan::Machine::speed)};
  summary.seconds_alone =
      simulate(alone, {.pipelines = {{0}}, .of_unit = std::vector<int>(alone.units.size())}).seconds;
  return summary;
}

std::optional<PlanSummary> StagePlanner::summary(const plan::WhatIf& what_if) const {
  if (!what_if.changes_anything()) return stages_ ? std::optional(summarise(workload_, *stages_)) : std::nullopt;
  if (is_too_large_) fail("a prediction needs a rehearsal, and this model is too large for one");
  const TrainingOptions options = options_after(what_if.changes, config_);
  const Preset preset = preset_of(options);
  if (!has_rehearsed()) {
    if (preset == Preset::pipeline && !what_if.changes.strategy.empty())
      fail("a prediction of a pipeline needs a loop that has called forward_backward() on several hosts");
    return std::nullopt;
  }
  const plan::Profile profile = data_parallel_profile(workload_);
  const PlanSummary data_parallel = predict_data_parallel(worker_, config_, profile, what_if);
  Workload imagined = workload_;
  imagined.rows = what_if.changes.batch_size.value_or(imagined.rows);
  if (what_if.cluster) imagined.machines = plan::imagine(profile, *what_if.cluster).machines;
  if (what_if.cluster) imagined.fixed_pipelines.clear();
  if (has_plan(options) && preset != Preset::allreduce) {
    const Choice choice = choose(imagined, preset == Preset::pipeline, [&] { return data_parallel.seconds; });
    if (choice.stages) return summarise(imagined, *choice.stages);
  }
  // A job that is data parallel has better measurements of that, once it has taken a few steps.
  return !stages_ && tuner_.has_measured() ? std::nullopt : std::optional(data_parallel);
}

void StagePlanner::log_stages(const Stages& stages) const {
  const auto name = [&](int rank) { return worker_.communicator->name(rank); };
  const PlanSummary summary = summarise(workload_, stages);
  const bool has_figures = summary.link_rate > 0 && !is_too_large_;
  log("pipeline for ", plan::setting(summary), ": ", in_words(workload_, stages, name),
      has_figures
          ? cat("; a step should send ", plan::amount(summary.bytes), " and take ", plan::milliseconds(summary.seconds))
          : "");
  std::vector<std::string> idle;
  std::ranges::transform(idle_ranks(workload_, stages), std::back_inserter(idle), name);
  if (idle.empty()) return;
  log(join(idle), idle.size() == 1 ? " sits" : " sit", " idle, since ",
      is_asked_for_ || is_too_large_ ? "the model has no more blocks that can move"
                                     : "a step would be no faster otherwise");
}

}  // namespace covey::pipeline
