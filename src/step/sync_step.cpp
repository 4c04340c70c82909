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

namespace covey {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr std::int64_t kStepsBetweenHashes = 256;
constexpr std::string_view kNotFinite = " has a NaN or infinite gradient, so all skip the update";

bool is_active(const Report& report) { return report.intent != Intent::finish; }

std::unique_ptr<Owners> make_owners(Worker& worker, const LocalGradients& gradients, const ModelDescription& model,
                                    const TrainingOptions& options) {
  if (worker.is_resident) return make_gpu_owners(worker, options.compression);
  if (has_plan(options) || !is_synchronous(options)) return make_peer_owners(worker, model.overlap_forward);
  return make_server_owners(worker, gradients, model, options);
}

}  // namespace

SyncStep::SyncStep(const Group& group, const ModelDescription& model, TrainingOptions options, Replication* replication)
    : group_(group),
      communicator_(group.communicator()),
      options_(std::move(options)),
      warn_of_batch_norm_(model.has_local_batch_norm),
      // Local batch norm would give other results with other shares.
      balances_(options_.combine == Combine::mean && !model.has_local_batch_norm),
      worker_(group, model, options_),
      arena_(worker_.arena),
      gradients_(worker_, options_.combine),
      whole_layers_(worker_, gradients_),
      split_layers_(worker_, gradients_),
      owners_(make_owners(worker_, gradients_, model, options_)),
      tuner_(worker_, options_, model.overlap_forward),
      buffers_(group, model.buffers, options_.buffers),
      checks_(worker_, habits_),
      rules_(arena_.size()),
      loss_(kNaN),
      reports_(group.size()),
      per_rank_(group.size()) {
  if (replication != nullptr) owners_ = replicate(std::move(owners_), worker_, gradients_, *replication);
  const std::size_t length = sizeof(Report) + arena_.size() + buffers_.size();
  messages_.resize(length * group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    const auto flags = std::span(messages_).subspan(rank * length + sizeof(Report), length - sizeof(Report));
    gradient_forms_.emplace_back(flags.first(arena_.size()));
    buffer_flags_.emplace_back(flags.last(buffers_.size()));
  }
  worker_.observer.begin_step();
}

PlanSummary SyncStep::plan(const std::optional<Cluster>& what_if) const {
  if (!has_plan(options_))
    fail("only strategies auto, hybrid and allreduce have a plan, and this is ", options_.strategy);
  return tuner_.summary(what_if);
}

void SyncStep::set_batch(double rows, double total, Sampler* sampler) {
  worker_.refuse_forked_child();  // Before a backward pass writes to the arena.
  gradients_.set_batch(rows, total);
  if (sampler != nullptr && !balances_) sampler->fix_shares();  // For any other optimizer too.
  balancer_.use(sampler);
  checks_.use(sampler);
}

void SyncStep::set_samples(double samples) {
  if (!gradients_.try_set_samples(samples)) negotiate(Intent::next_pass, samples);
}

double SyncStep::pass_weight() const { return options_.combine == Combine::mean ? gradients_.weight() : 1; }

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
  if (!gradients_.reduced()) negotiate(Intent::reduce);
  habits_.looks_back = false;
}

std::optional<StepResult> SyncStep::negotiate(Intent intent, double next_samples) {
  worker_.arrivals.wait_for_all();
  hear_of_skip();
  gradients_.track_leftovers(habits_.reports_clearing);
  edits_hash_ = intent == Intent::step ? mix(sample_weights(worker_), worker_.now().shards.take_edits()) : 0;
  const bool hash_is_due = steps_ % kStepsBetweenHashes == 0 || std::has_single_bit<std::uint64_t>(steps_);
  bool hashes =
      intent == Intent::finish ? !retired_ : intent == Intent::step && (hash_is_due || habits_.touched_weights);
  Intent reported = intent;
  while (true) {
    swap_reports(std::exchange(reported, intent), next_samples, hashes);
    const Intent served = least_intent(reports_);
    const auto reduced = std::ranges::count_if(reports_, &Report::reduced);
    if (served == Intent::next_pass) {
      gradients_.settle_shares(reports_, reports_[group_.rank()]);
    } else if (served == Intent::finish) {
      check_replicas(worker_, reports_, steps_);
      standing_in_ = false;
      return std::nullopt;
    } else if (std::ranges::any_of(reports_, &Report::looks_back)) {
      checks_.before_looking_back(reports_, weights_);
      if (!std::ranges::all_of(reports_, is_active)) {
        if (intent == Intent::finish) reported = Intent::reduce;  // Only then does it offer its gradients.
        continue;
      }
      publish_gradients(contributions(false));  // With the last step's weights.
    } else if (served == Intent::step && group_.size() > 1 && std::ranges::any_of(reports_, &Report::touched_weights) &&
               !std::ranges::all_of(reports_, &Report::weights_hash)) {
      hashes = true;
      continue;
    } else if (reduced > 0 && reduced < group_.size()) {
      // Some have added to the combined gradient. The mean of all arenas is still right, once all have offered theirs.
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
        log(communicator_->name(group_.rank()), " has no batches left; it stands in until the others have finished");
      }
      return serve_step(reduced > 0);
    }
    if (served == intent) return std::nullopt;
  }
}

void SyncStep::swap_reports(Intent intent, double next_samples, bool hashes) {
  const std::size_t length = messages_.size() / group_.size();
  const auto message = std::span(messages_).subspan(group_.rank() * length, length);
  Report own;
  const auto forms = message.subspan(sizeof own, arena_.size());
  gradients_.describe(intent, own, forms, rules_);
  owners_->describe(own, forms, rules_);
  checks_.describe(own, forms);
  own.stop = stop_ || sigterm_received();
  own.rules_hash = rules_hash_;
  own.edits_hash = edits_hash_;
  own.next_samples = next_samples;
  own.loss = loss_;
  own.looked = looked_ && gradients_.reduced() && intent == Intent::step;
  if (intent >= Intent::step) buffers_.find_changed(message.last(buffers_.size()));
  own.busy = worker_.observer.busy_seconds();
  balancer_.describe(own);
  if (hashes && group_.size() > 1) hash_weights(worker_, own);
  FactorBuffer& factors = worker_.now().factors;
  factors.publish_table();
  std::memcpy(message.data(), &own, sizeof own);
  worker_.fence(message, messages_);
  factors.read_tables();
  for (int rank = 0; rank < group_.size(); ++rank) {
    reports_[rank] = Reader(as_text(std::as_bytes(std::span(messages_).subspan(rank * length)))).get<Report>();
    if (reports_[rank].has_gradients != 0 && !factors.is_finite(rank)) reports_[rank].not_finite = 1;
  }
  owners_->hear(reports_, gradient_forms_);
}

Contributions SyncStep::contributions(bool reduced) const {
  return {.combine = options_.combine,
          .weights = weights_,
          .forms = gradient_forms_,
          .reduced = reduced,
          .reports = reports_};
}

// Workers that looked at the combined gradient may have changed it, as clipping does. The others have not.
Contributions SyncStep::reduced_contributions() {
  if (const auto editor = checks_.gradient_editor(reports_)) {
    publish_gradients(from_one(*editor));
    worker_.fence();  // A server drops the sum as soon as one worker asks for the update.
    const std::size_t length = messages_.size() / group_.size();
    for (int rank = 0; rank < group_.size(); ++rank) {
      if (rank != *editor) std::ranges::copy(gradient_forms_[*editor], &messages_[rank * length + sizeof(Report)]);
    }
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
  if (rank == group_.rank()) gradients_.offer_all();
  worker_.fence();
  return {.weights = weights_, .forms = gradient_forms_, .reports = reports_};
}

void SyncStep::serve_reduce() {
  weigh(reports_, options_.combine, weights_);
  checks_.before_combining(reports_, weights_);
  if (log_exceptions(false)) commit_compression_errors();
  if (worker_.now().compressed) worker_.fence();  // Owners are about to overwrite what the errors are taken from.
  publish_gradients(contributions(false));
  if (const double total = std::accumulate(weights_.begin(), weights_.end(), 0.0); total > 0)
    gradients_.set_share_of_reduced(weights_[group_.rank()] / total);
}

void SyncStep::publish_gradients(const Contributions& from) {
  std::vector<std::uint8_t> used(arena_.size());
  for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter)
    used[parameter] = Owner::is_used(from, parameter);
  owners_->publish_gradients(from);
  gradients_.become_reduced(used);
}

StepResult SyncStep::serve_step(bool reduced) {
  checks_.before_step(reports_, steps_ + 1);
  check_replicas(worker_, reports_, steps_);
  if (reports_[0].state_hash != 0) {
    habits_.state.write_to(owners_->state());
    worker_.fence();  // Where servers hold the state, one worker has written for all.
  }
  std::ranges::transform(reports_, per_rank_.begin(),
                         [](const Report& report) { return report.not_finite != 0 ? -1 : report.samples; });
  communicator_->engine().meter.add_lead(std::ranges::max(reports_, {}, &Report::busy).busy -
                                         reports_[group_.rank()].busy);
  buffers_.merge(buffer_flags_, per_rank_);
  StepResult result = apply(reduced);
  habits_.state.clear();
  habits_.touched_weights = false;
  habits_.uncombined.clear();
  for (std::size_t parameter = 0; !gradients_.reduced() && group_.size() > 1 && parameter < arena_.size();
       ++parameter) {
    if (Owner::is_used(contributions(false), parameter)) habits_.uncombined.push_back(parameter);
  }
  gradients_.end_step(weights_[group_.rank()]);
  owners_->end_step();
  loss_ = kNaN;
  looked_ = was_skipped_ = false;
  ++steps_;
  const double batch = balancer_.after_step(reports_);
  result.planned = tuner_.after_step({reports_, rules_, owners_->update_seconds(), reduced, batch});
  worker_.observer.begin_step();
  return result;
}

StepResult SyncStep::step_split_layers() {
  // With none, which is so until the planner has chosen, the gradients wait for step().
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
  weigh(reports_, reduced ? Combine::mean : options_.combine, weights_);
  if (!reduced) checks_.before_combining(reports_, weights_);
  const bool finite = log_exceptions(reduced);
  StepResult& result = outcome_;
  result = {.applied = finite && std::ranges::any_of(reports_, &Report::contributes),
            .stop = std::ranges::any_of(reports_, &Report::stop),
            .loss = mean_loss(reports_),
            .gradient_norm = kNaN};
  for (const Report& report : reports_) result.samples += report.contributes() ? report.samples_seen : 0;
  if (result.applied) {
    if (!reduced) commit_compression_errors();
    const Contributions from = reduced ? reduced_contributions() : contributions(false);
    double scale = 1;
    if (options_.clip_norm > 0) {
      result.gradient_norm = owners_->gradient_norm(from, rules_);
      scale = clipping_factor(result.gradient_norm, options_.clip_norm);
    }
    owners_->update(from, rules_, scale);
  }
  return result;
}

void SyncStep::commit_compression_errors() {
  const Arrangement& now = worker_.now();
  for (std::size_t parameter = 0; now.compressed && weights_[group_.rank()] != 0 && parameter < arena_.size();
       ++parameter) {
    if (now.is_compressed(parameter) && gradient_forms_[group_.rank()][parameter] == kInArena)
      now.compressed->commit(parameter);
  }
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

// Returns whether every gradient that counts is finite.
bool SyncStep::log_exceptions(bool reduced) {
  std::vector<std::string> notes;
  bool finite = true;
  bool unequal = false;
  // An optimizer that takes a closure has done its work before the step, and may have cleared the gradients.
  const bool was_used_up = looked_ && std::ranges::none_of(reports_, &Report::has_gradients);
  for (int rank = 0; rank < group_.size(); ++rank) {
    const Report& report = reports_[rank];
    const bool spoils = report.not_finite != 0 && (reduced || weights_[rank] != 0);
    finite = finite && !spoils;
    unequal = unequal || report.samples != reports_[0].samples;
    if (reduced) continue;
    if (spoils) notes.push_back(cat(communicator_->name(rank), kNotFinite));
    if (report.samples > 0 && report.has_gradients == 0 && group_.size() > 1 && !was_used_up) {
      notes.push_back(communicator_->name(rank) + " has no gradient and counts for nothing");
    }
  }
  if (group_.rank() != 0) return finite;
  if (!notes.empty()) log_exception(steps_ + 1, join(notes, "; "));
  if (unequal && std::exchange(warn_of_batch_norm_, false)) {
    log("the workers' shares differ and batch norm uses each worker's own samples; set sync_batch_norm for the result "
        "that one process would give");
  }
  return finite;
}

void SyncStep::log_exception(std::int64_t step, const std::string& note) {
  constexpr std::int64_t kAlwaysLogged = 8;
  ++exceptions_;
  if (exceptions_ > kAlwaysLogged && !std::has_single_bit<std::uint64_t>(exceptions_)) return;
  log("step ", step, ": ", note, exceptions_ > kAlwaysLogged ? cat(" (", exceptions_, " such steps so far)") : "");
}

bool SyncStep::run_ahead() {
  if (!worker_.is_resident || group_.size() > 1) return false;
  if (options_.clip_norm == 0) owners_->run_ahead();  // Clipping waits for the norm anyway.
  return true;
}

void SyncStep::hear_of_skip() {
  if (!owners_->take_skip()) return;
  was_skipped_ = true;
  log_exception(steps_, cat(communicator_->name(0), kNotFinite));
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
  state.rules = rules_;
}

void SyncStep::save(const std::filesystem::path& folder, TrainingState state) {
  if (group_.rank() != 0) return;
  prepare(state);
  const auto edited = habits_.state.over(*state.optimizer, arena_);
  state.optimizer = edited.get();
  state.step = steps_;
  save_checkpoint(folder, state);
}

std::string SyncStep::load(const std::filesystem::path& folder, TrainingState state) {
  prepare(state);
  load_checkpoint(folder, group_, state);
  resume_from(state);
  return std::move(state.extra);
}

void SyncStep::resume_from(const TrainingState& loaded) {
  steps_ = loaded.step;
  habits_.state.clear();
  buffers_.remember();
  if (worker_.now().compressed) worker_.now().compressed->forget_residuals();
  owners_->forget_residuals();
}

}  // namespace covey
