#include "step/sync_step.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "base/bytes.h"
#include "base/digest.h"
#include "base/log.h"
#include "base/termination.h"
#include "group/on_rank.h"
#include "kernels/rule_codec.h"
#include "step/drift.h"
#include "tuning/prediction.h"

namespace covey {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr std::int64_t kStepsBetweenHashes = 256;

bool is_active(const Report& report) { return report.intent != Intent::finish; }

}  // namespace

std::unique_ptr<Owners> make_host_owners(Worker& worker, const LocalGradients& gradients, const ModelDescription& model,
                                         const Configuration& config) {
  if (has_plan(config) || !is_synchronous(config)) return make_peer_owners(worker, config.overlap_forward);
  return make_server_owners(worker, gradients, model, config);
}

SyncStep::SyncStep(const Group& group, const ModelDescription& model, Configuration config,
                   const MakeOwners& make_owners)
    : group_(group),
      communicator_(group.communicator()),
      config_(std::move(config)),
      // Local batch norm would give other results with other shares.
      balances_(config_.combine == Combine::mean && !model.has_local_batch_norm),
      worker_(group, model, config_, first_plan(group, model, config_)),
      arena_(worker_.arena),
      gradients_(worker_, config_.combine),
      whole_layers_(worker_, gradients_),
      split_layers_(worker_, gradients_),
      owners_(make_owners ? make_owners(worker_, gradients_) : make_host_owners(worker_, gradients_, model, config_)),
      rules_(arena_.size()),
      tuner_(worker_, gradients_, config_),
      pipeline_(worker_, gradients_, tuner_, config_, rules_),
      buffers_(group, model.buffers, config_.buffers),
      checks_(worker_, habits_),
      log_(*communicator_, model.has_local_batch_norm),
      table_(worker_, buffers_.size()),
      samples_(group.size()) {
  gradients_.send_through([this](std::size_t parameter) { owners_->send(parameter); });
  worker_.before_rearranging = [this] { whole_layers_.fold_all(); };
  worker_.observer.begin_step();
}

Strategy::Parts SyncStep::parts() {
  Parts own{&arena_, &gradients_, &requests_, &whole_layers_, &split_layers_, this, config_.notices.get(), &habits_};
  own.pipeline = &pipeline_;
  return own;
}

PlanSummary SyncStep::plan(const plan::WhatIf& what_if) const {
  if (!has_plan(config_))
    fail("only strategies auto, hybrid, allreduce and pipeline have a plan, and this is ", config_.strategy);
  const pipeline::StagePlanner& planner = pipeline_.planner();
  const auto predict = [&](const plan::WhatIf& question) {
    auto staged = planner.summary(question);
    return staged ? std::move(*staged) : tuner_.summary(question);
  };
  plan::Remedies remedies = remedies_for(worker_, config_, what_if.changes);
  remedies.forward_backward =
      config_.may_pipeline && !planner.has_rehearsed() && (!has_weighed_a_pass_ || group_.size() == 1);
  PlanSummary summary = predict(what_if);
  if (!planner.is_too_large()) summary.advice = plan::advise(summary, what_if, remedies, predict);
  return summary;
}

void SyncStep::set_batch(double rows, double total, Sampler* sampler) {
  worker_.refuse_forked_child();  // This must precede a backward pass, which writes to the arena.
  gradients_.set_batch(rows, total);
  // This binds any other optimizer too. A pipeline's result does not depend on the shares.
  if (sampler != nullptr && !balances_ && !pipeline_.planner().stages()) sampler->fix_shares();
  balancer_.use(sampler);
  checks_.use(sampler);
}

void SyncStep::set_samples(double samples) {
  if (!gradients_.try_set_samples(samples)) negotiate(Intent::next_pass, {.samples = samples});
}

std::vector<PassReport> SyncStep::weigh_pass(const PassReport& own) {
  if (!std::isfinite(own.samples) || own.samples < 0)
    fail("the function returned the count ", own.samples, "; a count must be 0 or more");
  worker_.refuse_forked_child();
  config_.notices->learn(&Facts::calls_forward_backward);
  has_weighed_a_pass_ = true;
  gradients_.begin_weighed_pass();
  negotiate(Intent::next_pass, own);
  std::vector<PassReport> all(reports_.size());
  std::ranges::transform(reports_, all.begin(), &Report::next);
  return all;
}

void SyncStep::set_rules(std::vector<Rule> rules) {
  if (rules == rules_) return;
  if (rules.size() != arena_.size()) fail(rules.size(), " rules were given for ", arena_.size(), " parameters");
  std::ranges::for_each(rules, validate);
  rules_ = std::move(rules);
  rules_hash_ = checksum(encode_rules(rules_));
}

// Only sliced weights come from other workers. Waiting for any other's stage would wait for all stages before it, and
// a pre-norm block uses its last parameters first.
void SyncStep::wait_for_weights(std::optional<std::size_t> parameter) {
  if (!parameter) return worker_.arrivals.wait_for_all();
  if (worker_.now().holding(*parameter).kind == Holding::Kind::sliced) worker_.arrivals.wait_for(*parameter);
}

void SyncStep::reduce_gradients() {
  looked_ = true;
  config_.notices->learn(&Facts::reads_gradients);
  if (!gradients_.reduced()) negotiate(Intent::reduce);
  habits_.looks_back = false;
}

std::optional<StepResult> SyncStep::negotiate(Intent intent, const PassReport& next) {
  worker_.arrivals.wait_for_all();
  hear_of_skip();
  gradients_.track_leftovers(habits_.reports_clearing);
  const auto edits = [&] { return mix(worker_.now().shards.take_edits(), worker_.now().staged.take_edits()); };
  edits_hash_ = intent == Intent::step ? mix(sample_weights(worker_), edits()) : 0;
  const bool hash_is_due = steps_ % kStepsBetweenHashes == 0 || std::has_single_bit<std::uint64_t>(steps_);
  bool hashes =
      intent == Intent::finish ? !retired_ : intent == Intent::step && (hash_is_due || habits_.touched_weights);
  Intent reported = intent;
  while (true) {
    swap_reports(std::exchange(reported, intent), next, hashes);
    const Intent served = least_intent(reports_);
    const auto reduced = std::ranges::count_if(reports_, &Report::reduced);
    if (served == Intent::next_pass) {
      pipeline_.check_attendance(reports_);
      gradients_.settle_shares(reports_, reports_[group_.rank()]);
    } else if (served == Intent::finish) {
      check_replicas(worker_, reports_, steps_);
      standing_in_ = false;
      return std::nullopt;
    } else if (std::ranges::any_of(reports_, &Report::looks_back)) {
      checks_.before_looking_back(reports_, weights_);
      if (!std::ranges::all_of(reports_, is_active)) {
        if (intent == Intent::finish) reported = Intent::reduce;  // A worker sends its gradients only with that intent.
        continue;
      }
      publish_gradients(contributions(false));  // They get the workers' weights of the last step.
    } else if (served == Intent::step && group_.size() > 1 && std::ranges::any_of(reports_, &Report::touched_weights) &&
               !std::ranges::all_of(reports_, &Report::weights_hash)) {
      hashes = true;
      continue;
    } else if (reduced > 0 && reduced < group_.size()) {
      // Some have added to the combined gradient. The mean of all arenas is still right, once all have sent theirs.
      checks_.before_adding_to_combined(reports_);
      gradients_.forget_reduction();
      continue;
    } else if (served == Intent::reduce) {
      serve_reduce();
    } else if (served == Intent::step_split_layers) {
      if (find_dissent(reports_, &Report::intent, [](const Report&) { return true; }))
        fail("only some workers called step_split_layers()");
      return apply(false);
    } else {
      if (intent == Intent::finish && !std::exchange(standing_in_, true)) {
        log(communicator_->name(group_.rank()),
            " has no batches left; it stands in, with no gradient, until the others have finished");
      }
      return serve_step(reduced > 0);
    }
    if (served == intent) return std::nullopt;
  }
}

void SyncStep::swap_reports(Intent intent, const PassReport& next, bool hashes) {
  Report own;
  const std::span<std::uint8_t> forms = table_.own_forms();
  gradients_.describe(intent, own, forms, rules_);
  owners_->describe(own, forms, rules_);
  checks_.describe(own, forms);
  own.stop = requests_.stop || sigterm_received();
  own.rules_hash = rules_hash_;
  own.edits_hash = edits_hash_;
  own.next = next;
  pipeline_.describe(own);
  own.loss = requests_.loss;
  own.looked = looked_ && gradients_.reduced() && intent == Intent::step;
  if (intent >= Intent::step) buffers_.find_changed(table_.own_buffer_flags());
  own.busy = worker_.observer.busy_seconds();
  balancer_.describe(own);
  if (hashes && group_.size() > 1) hash_weights(worker_, own);
  table_.swap_reports(own);
  owners_->hear(reports_, table_.forms);
  // Error feedback would otherwise train on what is left of a batch that the loop has rejected.
  if (std::ranges::any_of(reports_, [](const Report& report) { return (report.news & kGaveUp) != 0; }))
    worker_.now().exchanges.reset();
}

Contributions SyncStep::contributions(bool reduced) const {
  return {.combine = config_.combine, .weights = weights_, .forms = table_.forms, .reduced = reduced};
}

// Weighs gradients that have not been combined yet. Error feedback is on unless a gradient that counts is not finite.
Contributions SyncStep::weigh_own_gradients() {
  weigh(reports_, config_.combine, weights_);
  checks_.before_combining(reports_, weights_);
  pipeline_.check_scalings(reports_);
  log_.review(steps_ + 1, reports_, weights_, looked_);
  Contributions from = contributions(false);
  from.feeds_back = std::ranges::equal(
      reports_, weights_, [](const Report& report, double weight) { return report.not_finite == 0 || weight == 0; });
  return from;
}

// Workers that looked at the combined gradient may have changed it, as clipping does. The others have not.
Contributions SyncStep::reduced_contributions() {
  const bool repeats_updates =
      config_.survives_losses || worker_.now().plan.pipelines.size() > 1 ||
      std::ranges::count(worker_.now().pieces.holdings, Holding::Kind::mirrored, &Holding::kind) > 0;
  if (const auto editor = checks_.gradient_editor(reports_, repeats_updates)) {
    publish_gradients(from_one(*editor));
    worker_.fence();  // A server drops the sum as soon as one worker asks for the update.
    table_.adopt_forms_of(*editor);
    return contributions(true);
  }
  const auto looker = std::ranges::find_if(reports_, &Report::looked);
  const bool updates = std::ranges::any_of(rules_, [](const Rule& rule) { return rule.kind != Rule::Kind::none; });
  if (!updates || looker == reports_.end() || std::ranges::all_of(reports_, &Report::looked))
    return contributions(true);
  return from_one(static_cast<int>(looker - reports_.begin()));
}

Contributions SyncStep::from_one(int rank) {
  std::ranges::fill(weights_, 0);
  weights_[rank] = 1;
  if (rank == group_.rank()) gradients_.send_all();
  worker_.fence();
  return {.weights = weights_, .forms = table_.forms, .source = rank};
}

void SyncStep::serve_reduce() {
  publish_gradients(weigh_own_gradients());
  if (const double total = std::accumulate(weights_.begin(), weights_.end(), 0.0); total > 0)
    gradients_.set_share_of_reduced(weights_[group_.rank()] / total);
}

void SyncStep::publish_gradients(const Contributions& from) {
  pipeline_.refuse_if_too_large("read its gradients, other than with clip_grad_norm_");
  owners_->publish_gradients(from);
  gradients_.become_reduced(from);
}

StepResult SyncStep::serve_step(bool reduced) {
  checks_.before_step(reports_, steps_ + 1);
  check_replicas(worker_, reports_, steps_);
  worker_.now().staged.take_back();
  if (reports_[0].state_hash != 0) {
    habits_.state.write_to(owners_->state());
    worker_.fence();  // Where servers hold the state, one worker has written for all.
  }
  std::ranges::transform(reports_, samples_.begin(),
                         [](const Report& report) { return report.not_finite != 0 ? -1 : report.samples; });
  communicator_->engine().meter.add_lead(std::ranges::max(reports_, {}, &Report::busy).busy -
                                         reports_[group_.rank()].busy);
  buffers_.merge(table_.buffer_flags, samples_);
  StepResult result = apply(reduced);
  habits_.state.clear();
  habits_.touched_weights = false;
  habits_.uncombined.clear();
  for (std::size_t parameter = 0; !gradients_.reduced() && group_.size() > 1 && parameter < arena_.size();
       ++parameter) {
    if (contributions(false).is_used(parameter)) habits_.uncombined.push_back(parameter);
  }
  gradients_.end_step(weights_[group_.rank()]);
  owners_->end_step();
  requests_.loss = kNaN;
  looked_ = was_skipped_ = false;
  ++steps_;
  result.planned = tune(reduced);
  worker_.observer.begin_step();
  return result;
}

// Returns true if there is a new plan.
bool SyncStep::tune(bool reduced) {
  if (!has_weighed_a_pass_ && is_active(reports_[group_.rank()]))
    config_.notices->learn(&Facts::steps_without_forward_backward);
  bool has_planned = pipeline_.after_step(reports_);
  const double batch = balancer_.after_step(reports_, pipeline_.planner().wanted_shares());
  has_planned = has_planned || tuner_.after_step({reports_, rules_, owners_->update_seconds(), reduced, batch});
  if (has_planned) config_.notices->learn(&Facts::has_planned);
  return has_planned;
}

StepResult SyncStep::step_split_layers() {
  // With no split layer, as before the planner has chosen, the gradients wait for step().
  if (!worker_.now().plan.splits_any()) return {.applied = false, .loss = kNaN, .gradient_norm = kNaN};
  if (gradients_.reduced()) fail("step_split_layers() must come before anything looks at the global gradient");
  const StepResult result = negotiate(Intent::step_split_layers).value_or(StepResult{});
  for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
    if (worker_.now().holding(parameter).is_split()) gradients_.dropped(parameter);
  }
  return result;
}

StepResult SyncStep::apply(bool reduced) {
  agree_on_rules();
  if (reduced) weigh(reports_, Combine::mean, weights_);
  const Contributions own = reduced ? contributions(true) : weigh_own_gradients();
  const bool finite = reduced ? std::ranges::none_of(reports_, &Report::not_finite) : own.feeds_back;
  StepResult& result = outcome_;
  result = {.applied = finite && std::ranges::any_of(reports_, &Report::contributes),
            .stop = std::ranges::any_of(reports_, &Report::stop),
            .loss = mean_loss(reports_),
            .gradient_norm = kNaN};
  for (const Report& report : reports_) result.samples += report.contributes() ? report.samples_seen : 0;
  if (!result.applied) return result;
  const Contributions from = reduced ? reduced_contributions() : own;
  if (!from.reduced) owners_->commit(from);
  double scale = 1;
  if (config_.clip_norm > 0) {
    result.gradient_norm = owners_->gradient_norm(from, rules_);
    scale = clipping_factor(result.gradient_norm, config_.clip_norm);
  }
  owners_->update(from, rules_, scale);
  return result;
}

void SyncStep::agree_on_rules() {
  if (const auto ranks = find_dissent(reports_, &Report::rules_hash, is_active)) {
    fail("in step ", steps_ + 1, ", ", communicator_->name(ranks->first), " and ", communicator_->name(ranks->second),
         " have different optimizer settings, such as the learning rate; drive schedulers with values that all share");
  }
  // A worker that stands in does not run the loop that changes the settings.
  if (!find_dissent(reports_, &Report::rules_hash, [](const Report&) { return true; })) return;
  const int active = static_cast<int>(std::ranges::find_if(reports_, is_active) - reports_.begin());
  set_rules(decode_rules(on_rank(group_, active, [&] { return encode_rules(rules_); }), arena_.size()));
}

bool SyncStep::run_ahead() {
  if (group_.size() > 1) return false;
  if (config_.clip_norm == 0) owners_->run_ahead();  // Clipping waits for the norm anyway.
  return true;
}

void SyncStep::hear_of_skip() {
  if (!owners_->take_skip()) return;
  was_skipped_ = true;
  log_.note_skip(steps_);
}

void SyncStep::retire() {
  retired_ = true;
  balancer_.use(nullptr);
  checks_.use(nullptr);
  buffers_.let_go();
}

OptimizerState& SyncStep::optimizer_state() {
  worker_.arrivals.wait_for_all();
  hear_of_skip();
  return owners_->state();
}

void SyncStep::prepare(TrainingState& state) {
  state.optimizer = &optimizer_state();
  state.shards = &worker_.now().shards;
  state.staged = &worker_.now().staged;
  state.rules = rules_;
}

void SyncStep::save(const std::filesystem::path& folder, TrainingState state) {
  state.step = steps_;
  if (group_.rank() == 0) write(folder, std::move(state));
}

void SyncStep::write(const std::filesystem::path& folder, TrainingState state) {
  prepare(state);
  const auto edited = habits_.state.over(*state.optimizer, arena_);
  state.optimizer = edited.get();
  save_checkpoint(folder, state);
}

std::string SyncStep::load(const std::filesystem::path& folder, TrainingState state) {
  prepare(state);
  load_checkpoint(folder, group_, state);
  resume_from(state.step);
  return std::move(state.extra);
}

void SyncStep::resume_from(std::int64_t steps) {
  steps_ = steps;
  habits_.state.clear();
  buffers_.remember();
  owners_->reset();
}

}  // namespace covey
