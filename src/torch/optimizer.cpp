#include <cstdlib>

#include "base/log.h"
#include "base/termination.h"
#include "covey/torch.h"
#include "group/on_rank.h"
#include "strategy/snapshots.h"
#include "torch/chain.h"

namespace covey::torch {

struct Optimizer::State {
  State(Group workers, ::torch::nn::Module& model, const TrainingOptions& options)
      : group(std::move(workers)),
        binding(group, model, options),
        shares(options.shares),
        synchronous(is_synchronous(options)),
        federated(preset_of(options) == Preset::federated),
        base(strategy().frozen_base()),
        group_of(binding.size()),
        snapshots(strategy(), group, rules, sampler) {}

  [[nodiscard]] Strategy& strategy() const { return binding.strategy(); }
  [[nodiscard]] double factor() const { return schedule ? schedule(strategy().steps()) : 1; }

  void bring_up_to_date() {
    binding.notice_changes();
    std::vector<Rule> by_parameter(binding.size());
    const double now = factor();
    for (std::size_t index = 0; index < binding.size(); ++index) {
      if (const auto number = group_of[index]) by_parameter[index] = rules[*number];
      by_parameter[index].lr *= now;
    }
    strategy().set_rules(std::move(by_parameter));
    if (!rules.empty()) strategy().add_value("lr", rules.front().lr * now);
  }

  void recover_if_due() {
    if (!snapshots.must_recover()) return;
    bring_up_to_date();
    snapshots.recover();
    binding.clear_gradients();
  }

  TrainingState for_checkpoint(const std::string& extra, Saved saved = Saved::everything) {
    snapshots.roll_back();
    bring_up_to_date();
    return {.model = binding.state(),
            .sampler = sampler ? &*sampler : nullptr,
            .extra = extra,
            .base = saved == Saved::only_trained ? base : FrozenBase()};
  }

  void after_step(const StepResult& result) {
    binding.mark_updated();
    recover_if_due();
    snapshots.end_step();
    if (result.stop) exit_if_saving();
  }

  void exit_if_saving() {
    if (sigterm_folder.empty()) return;
    while (!synchronous && strategy().stand_in()) continue;
    strategy().save(sigterm_folder, for_checkpoint("{}", saved_on_sigterm));
    if (group.rank() == 0)
      covey::log("stopped on request after step ", strategy().steps(), "; saved to ", sigterm_folder.string());
    if (!federated) group.barrier();
    group.close();
    std::exit(kTerminatedStatus);
  }

  Group group;
  Binding binding;
  std::vector<double> shares;
  bool synchronous;
  bool federated;
  FrozenBase base;
  std::vector<Rule> rules;
  std::vector<std::optional<std::size_t>> group_of;
  std::function<double(std::int64_t)> schedule;
  std::optional<Sampler> sampler;
  Snapshots snapshots;
  std::filesystem::path sigterm_folder;
  Saved saved_on_sigterm = Saved::everything;
};

Optimizer::Optimizer(std::shared_ptr<State> state) : state_(std::move(state)) {}

Optimizer::~Optimizer() {
  if (!state_ || std::uncaught_exceptions() > 0) return;
  try {
    net::ProgressEngine& engine = state_->group.communicator()->engine();
    if (!engine.is_forked_copy() &&
        (engine.usable() || state_->federated || state_->strategy().parts().recovery != nullptr))
      join();
  } catch (const std::exception& error) {
    covey::log(error.what());
  }
}

StepResult Optimizer::step(std::optional<double> loss) {
  state_->snapshots.before_step();
  state_->bring_up_to_date();
  if (loss) state_->strategy().requests().loss = *loss;
  const StepResult result = state_->strategy().step();
  state_->after_step(result);
  return result;
}

double Optimizer::forward_backward(const Chain& model, const Loss& loss, const ::torch::Tensor& inputs,
                                   const ::torch::Tensor& targets, const Count& count) {
  state_->bring_up_to_date();
  std::vector<bool> is_trained(state_->binding.size());
  for (const Chain::Link& link : model.links) {
    for (const at::Tensor& parameter : link.parameters) {
      const std::size_t index = state_->binding.index_of(parameter);
      is_trained[index] = parameter.requires_grad() && state_->group_of[index];
    }
  }
  return torch::forward_backward(state_->binding, {model, loss, count, inputs, targets}, is_trained,
                                 state_->sampler.has_value());
}

bool Optimizer::may_pipeline() const {
  const pipeline::StagePlanner& planner = state_->strategy().parts().pipeline->planner();
  return planner.stages() || planner.awaits_rehearsal();
}

StepResult Optimizer::step_split_layers() {
  state_->bring_up_to_date();
  const StepResult result = state_->strategy().layout().step_split_layers();
  state_->binding.mark_updated(true);
  state_->binding.show_gradients();
  return result;
}

PlanSummary Optimizer::plan(const std::optional<Cluster>& what_if, const PlanChanges& changes) const {
  return state_->strategy().layout().plan({what_if, changes});
}

void Optimizer::zero_grad() { state_->binding.clear_gradients(); }

void Optimizer::set_samples(double samples) {
  state_->binding.notice_changes();
  state_->strategy().set_samples(samples);
}

void Optimizer::reduce_gradients() {
  state_->binding.notice_changes();
  state_->strategy().reduce_gradients();
  state_->binding.show_gradients();
}

Optimizer::NoSync Optimizer::no_sync() {
  state_->strategy().gradients().hold(1);
  return {nullptr, [state = state_](void*) { state->strategy().gradients().hold(-1); }};
}

void Optimizer::join() {
  state_->bring_up_to_date();
  while (const auto result = state_->strategy().stand_in()) state_->after_step(*result);
  state_->snapshots.follow_group();
  if (state_->synchronous) return;
  state_->binding.mark_updated();
  if (was_asked_to_stop()) state_->exit_if_saving();
}

Rule& Optimizer::rule(std::size_t group) {
  if (group >= state_->rules.size()) fail("there is no parameter group ", group, "; there are ", state_->rules.size());
  return state_->rules[group];
}

void Optimizer::set_schedule(std::function<double(std::int64_t)> schedule) { state_->schedule = std::move(schedule); }
double Optimizer::learning_rate(std::size_t group) const { return state_->rules.at(group).lr * state_->factor(); }
std::int64_t Optimizer::steps() const { return state_->strategy().steps(); }

Sampler& Optimizer::use_sampler(std::int64_t samples, SamplerOptions options) {
  if (state_->sampler) fail("this optimizer has a sampler already; for evaluation, make a covey::Sampler of your own");
  if (state_->strategy().parts().recovery != nullptr &&
      (!options.shares.empty() || options.own_data || !options.parts.empty()))
    fail("with --min any worker may get any sample, so the sampler cannot have shares, own_data or parts");
  if (options.shares.empty()) options.shares = state_->shares;
  return state_->sampler.emplace(state_->group.rank(), state_->group.size(), samples, std::move(options));
}

std::optional<Share> Optimizer::next_share() {
  std::optional<Sampler>& given = state_->sampler;
  if (!given) fail("next_share() needs use_sampler() first");
  Sampler& sampler = *given;
  state_->snapshots.secure_finished_epoch();
  state_->recover_if_due();
  if (!state_->snapshots.before_batch()) return std::nullopt;
  auto share = sampler.next();
  if (!share) state_->snapshots.end_epoch();
  state_->binding.notice_changes();
  state_->strategy().set_batch(share ? static_cast<double>(share->indices.size()) : 0,
                               share ? static_cast<double>(share->total) : 0, &sampler);
  // A worker that had gone on to an evaluation's collective calls could not be brought back to stop with the others.
  if (!share && !state_->synchronous && !state_->sigterm_folder.empty()) join();
  return share;
}

void Optimizer::track(std::function<std::string()> save, std::function<void(const std::string&)> restore) {
  state_->snapshots.track(std::move(save), std::move(restore));
}

bool Optimizer::catch_up() {
  state_->snapshots.secure_finished_epoch();
  state_->recover_if_due();
  return state_->snapshots.resume();
}

void Optimizer::save(const std::filesystem::path& folder, const std::string& extra, Saved saved) {
  if (const Recovery* recovery = state_->strategy().parts().recovery; recovery != nullptr && !recovery->is_current())
    return;
  state_->strategy().save(folder, state_->for_checkpoint(extra, saved));
}

std::string Optimizer::load(const std::filesystem::path& folder) {
  std::string extra = state_->strategy().load(folder, state_->for_checkpoint("{}"));
  state_->binding.mark_updated();
  return extra;
}

std::optional<std::string> Optimizer::resume(const std::filesystem::path& folder) {
  if (!has_checkpoint(folder, state_->group)) return std::nullopt;
  std::string extra = load(folder);
  if (state_->group.rank() == 0) covey::log("resuming after step ", steps(), ", from ", folder.string());
  return extra;
}

void Optimizer::save_on_sigterm(const std::filesystem::path& folder, Saved saved) {
  state_->saved_on_sigterm = saved;
  state_->sigterm_folder = folder;
  watch_for_sigterm();
}

void Optimizer::request_stop() { state_->strategy().requests().stop = true; }

bool Optimizer::was_asked_to_stop() const { return state_->strategy().status().was_asked_to_stop; }

void Optimizer::log(std::string_view name, double value) { state_->strategy().add_value(name, value); }
Pace Optimizer::pace() const {
  const RunRecord* const record = state_->strategy().parts().record;
  return record != nullptr ? record->pace() : Pace{};
}

double Optimizer::epsilon() const { return state_->strategy().status().epsilon; }

Optimizer distribute(const Group& group, ::torch::nn::Module& model, const Rule& rule, const TrainingOptions& options) {
  return distribute(group, model, std::vector<ParameterGroup>{{model.parameters(), rule}}, options);
}

Optimizer distribute(const Group& group, ::torch::nn::Module& model, const std::vector<ParameterGroup>& groups,
                     const TrainingOptions& options) {
  auto state = std::make_shared<Optimizer::State>(group, model, options);
  for (const ParameterGroup& members : groups) {
    for (const at::Tensor& parameter : members.parameters) {
      const std::size_t index = state->binding.index_of(parameter);
      if (state->group_of[index].value_or(state->rules.size()) != state->rules.size()) {
        fail(state->strategy().arena().parameter(index).name, " is in more than one parameter group");
      }
      state->group_of[index] = state->rules.size();
    }
    state->rules.push_back(members.rule);
  }
  state->bring_up_to_date();
  return Optimizer(std::move(state));
}

Loader::Loader(Optimizer& optimizer, ::torch::Tensor inputs, ::torch::Tensor targets, SamplerOptions options)
    : optimizer_(&optimizer),
      sampler_(&optimizer.use_sampler(inputs.size(0), fitted(optimizer, inputs, std::move(options)))),
      inputs_(std::move(inputs)),
      targets_(std::move(targets)) {
  if (inputs_.size(0) != targets_.size(0))
    fail("there are ", inputs_.size(0), " inputs and ", targets_.size(0), " targets");
}

// Federated clients that all have the same data divide it, as other workers do.
SamplerOptions Loader::fitted(const Optimizer& optimizer, const ::torch::Tensor& inputs, SamplerOptions options) {
  if (!optimizer.state_->federated || options.own_data) return options;
  const at::Tensor first = inputs.slice(0, 0, 64).contiguous().cpu();
  options.own_data = !is_alike_on_all(
      optimizer.state_->group,
      cat(inputs.size(0), std::string_view(static_cast<const char*>(first.data_ptr()), first.nbytes())));
  return options;
}

Loader::Batch Loader::next() {
  const auto share = optimizer_->next_share();
  if (!share) return {};
  const at::Tensor indices = at::tensor(share->indices, at::kLong);
  return {inputs_.index_select(0, indices.to(inputs_.device())),
          targets_.index_select(0, indices.to(targets_.device()))};
}

}  // namespace covey::torch
