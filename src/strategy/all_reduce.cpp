#include "strategy/all_reduce.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "base/bytes.h"
#include "base/digest.h"
#include "base/log.h"
#include "base/termination.h"
#include "group/on_rank.h"
#include "state/shares.h"
#include "strategy/rule_codec.h"

namespace covey {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr std::int64_t kStepsBetweenHashes = 256;
constexpr std::size_t kStages = 16;

std::uint64_t memory_id(const Communicator& communicator, int optimizer, int use) {
  return mix(mix(communicator.context(), optimizer), use);
}

bool is_active(const Report& report) { return report.intent != Intent::finish; }

}  // namespace

AllReduce::AllReduce(const Group& group, ModelDescription model, TrainingOptions options)
    : group_(group),
      communicator_(group.communicator()),
      options_(std::move(options)),
      overlap_forward_(model.overlap_forward),
      warn_of_batch_norm_(model.has_local_batch_norm),
      number_(communicator_->next_optimizer()),
      arena_(std::move(model.parameters)),
      pieces_(arena_, deal_slices(arena_.bytes(), normalise_shares(options_.shares, group.size())), group.size()),
      replicas_(communicator_, memory_id(*communicator_, number_, 0), arena_),
      dense_(communicator_, memory_id(*communicator_, number_, 1), pieces_, replicas_),
      state_(communicator_, memory_id(*communicator_, number_, 2), arena_, pieces_),
      gradients_(arena_, {arena_.size(), &dense_}, options_.combine == Combine::mean),
      owner_(group.rank(), arena_, pieces_, replicas_, {arena_.size(), &dense_}),
      buffers_(group, std::move(model.buffers)),
      neighbours_(group.subgroup(replicas_.near_ranks())),
      rules_(arena_.size()),
      loss_(kNaN),
      reports_(group.size()),
      per_rank_(group.size()) {
  const std::size_t length = sizeof(Report) + arena_.size() + buffers_.size();
  messages_.resize(length * group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    const auto flags = std::span(messages_).subspan(rank * length + sizeof(Report), length - sizeof(Report));
    gradient_flags_.emplace_back(flags.first(arena_.size()));
    buffer_flags_.emplace_back(flags.last(buffers_.size()));
  }
  // Also the point after which every worker's windows are open.
  group_.broadcast(std::span(arena_.data(Arena::weights), arena_.bytes()));
}

void AllReduce::set_samples(double samples) {
  if (!gradients_.try_set_samples(samples)) negotiate(Intent::next_pass, samples);
}

double AllReduce::pass_weight() const { return options_.combine == Combine::mean ? gradients_.weight() : 1; }

void AllReduce::set_rules(std::vector<Rule> rules) {
  if (rules == rules_) return;
  if (rules.size() != arena_.size()) fail(rules.size(), " rules were given for ", arena_.size(), " parameters");
  std::ranges::for_each(rules, validate);
  rules_ = std::move(rules);
  rules_hash_ = checksum(encode_rules(rules_));
}

void AllReduce::reduce_gradients() {
  looked_ = true;
  if (!gradients_.reduced()) negotiate(Intent::reduce);
}

std::optional<StepResult> AllReduce::negotiate(Intent intent, double next_samples) {
  wait_for_all_weights();
  while (true) {
    swap_reports(intent, next_samples);
    const Intent served = least_intent(reports_);
    const auto reduced = std::ranges::count_if(reports_, &Report::reduced);
    if (served == Intent::next_pass) {
      gradients_.settle_shares(reports_, reports_[group_.rank()]);
    } else if (served == Intent::finish) {
      check_replicas();
      standing_in_ = false;
      return std::nullopt;
    } else if (reduced > 0 && reduced < group_.size()) {
      // Some have added to the combined gradient. The mean of all arenas is still right, once all have offered theirs.
      gradients_.forget_reduction();
      continue;
    } else if (served == Intent::reduce) {
      serve_reduce();
    } else {
      if (intent == Intent::finish && !std::exchange(standing_in_, true)) {
        log(communicator_->name(group_.rank()), " has no batches left; it stands in until the others have finished");
      }
      return serve_step(reduced > 0);
    }
    if (served == intent) return std::nullopt;
  }
}

void AllReduce::swap_reports(Intent intent, double next_samples) {
  const std::size_t length = messages_.size() / group_.size();
  const auto message = std::span(messages_).subspan(group_.rank() * length, length);
  Report own;
  gradients_.describe(intent, own, message.subspan(sizeof own, arena_.size()));
  own.stop = stop_ || sigterm_received();
  own.rules_hash = rules_hash_;
  own.next_samples = next_samples;
  own.loss = loss_;
  own.looked = looked_ && gradients_.reduced() && intent == Intent::step;
  if (intent >= Intent::step) buffers_.find_changed(message.last(buffers_.size()));
  const bool hash_is_due = steps_ % kStepsBetweenHashes == 0 || std::has_single_bit<std::uint64_t>(steps_);
  if (group_.size() > 1 && !retired_ && (intent == Intent::finish || (intent == Intent::step && hash_is_due))) {
    own.weights_hash = checksum(as_text({arena_.data(Arena::weights), arena_.bytes()})) | 1U;
  }
  std::memcpy(message.data(), &own, sizeof own);
  fence(message, messages_);
  for (std::size_t rank = 0; rank < reports_.size(); ++rank) {
    reports_[rank] = Reader(as_text(std::as_bytes(std::span(messages_).subspan(rank * length)))).get<Report>();
  }
}

Contributions AllReduce::contributions(bool reduced) const {
  return {.combine = options_.combine, .weights = weights_, .exists = gradient_flags_, .reduced = reduced};
}

// Workers that looked at the combined gradient may have changed it, as clipping does. The others have not.
Contributions AllReduce::reduced_contributions() {
  const auto looker = std::ranges::find_if(reports_, &Report::looked);
  const bool updates = std::ranges::any_of(rules_, [](const Rule& rule) { return rule.kind != Rule::Kind::none; });
  if (!updates || looker == reports_.end() || std::ranges::all_of(reports_, &Report::looked))
    return contributions(true);
  const auto rank = looker - reports_.begin();
  std::ranges::fill(weights_, 0);
  weights_[rank] = 1;
  if (rank == group_.rank()) gradients_.offer_all();
  fence();
  return {.weights = weights_, .exists = gradient_flags_};
}

void AllReduce::serve_reduce() {
  weigh(reports_, options_.combine, weights_);
  log_exceptions(false);
  const Contributions from = contributions(false);
  std::vector<std::uint8_t> used(arena_.size());
  for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
    used[parameter] = Owner::is_used(from, parameter);
    if (used[parameter] != 0) owner_.publish_gradient(from, parameter);
  }
  fence();
  gradients_.become_reduced(used);
}

StepResult AllReduce::serve_step(bool reduced) {
  check_replicas();
  agree_on_rules();
  weigh(reports_, reduced ? Combine::mean : options_.combine, weights_);
  const bool finite = log_exceptions(reduced);
  StepResult result{.applied = finite && std::ranges::any_of(reports_, &Report::contributes),
                    .stop = std::ranges::any_of(reports_, &Report::stop),
                    .loss = mean_loss(reports_),
                    .gradient_norm = kNaN};
  for (std::size_t rank = 0; rank < reports_.size(); ++rank) {
    const Report& report = reports_[rank];
    if (report.contributes()) result.samples += report.samples_seen;
    per_rank_[rank] = report.not_finite != 0 ? 0 : report.samples;
  }
  buffers_.merge(buffer_flags_, per_rank_);

  if (result.applied) {
    const Contributions from = reduced ? reduced_contributions() : contributions(false);
    double scale = 1;
    if (options_.clip_norm > 0) {
      constexpr double kTorchEpsilon = 1e-6;
      result.gradient_norm = gradient_norm(from);
      scale = std::min(1.0, options_.clip_norm / (result.gradient_norm + kTorchEpsilon));
    }
    update(from, scale);
  }
  gradients_.end_step();
  loss_ = kNaN;
  looked_ = false;
  ++steps_;
  return result;
}

void AllReduce::check_replicas() const {
  const auto has_hash = [](const Report& report) { return report.weights_hash != 0; };
  if (const auto ranks = find_dissent(reports_, &Report::weights_hash, has_hash)) {
    fail("after ", steps_, " steps, the weights of ", communicator_->name(ranks->first), " and ",
         communicator_->name(ranks->second), " differ; any change to weights must be made alike on every worker");
  }
}

void AllReduce::agree_on_rules() {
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
bool AllReduce::log_exceptions(bool reduced) {
  std::vector<std::string> notes;
  bool finite = true;
  bool unequal = false;
  for (int rank = 0; rank < group_.size(); ++rank) {
    const Report& report = reports_[rank];
    const bool spoils = report.not_finite != 0 && (reduced || weights_[rank] != 0);
    finite = finite && !spoils;
    unequal = unequal || report.samples != reports_[0].samples;
    if (reduced) continue;
    if (spoils) notes.push_back(communicator_->name(rank) + " has a NaN or infinite gradient, so all skip the update");
    if (report.samples > 0 && report.has_gradients == 0 && group_.size() > 1) {
      notes.push_back(communicator_->name(rank) + " has no gradient and counts for nothing");
    }
  }
  if (group_.rank() != 0) return finite;
  constexpr std::int64_t kAlwaysLogged = 8;
  if (!notes.empty()) ++exceptions_;
  if (!notes.empty() && (exceptions_ <= kAlwaysLogged || std::has_single_bit<std::uint64_t>(exceptions_))) {
    log("step ", steps_ + 1, ": ", join(notes, "; "),
        exceptions_ > kAlwaysLogged ? cat(" (", exceptions_, " such steps so far)") : "");
  }
  if (unequal && std::exchange(warn_of_batch_norm_, false)) {
    log("the workers' shares differ and batch norm uses each worker's own samples; set sync_batch_norm for the result "
        "that one process would give");
  }
  return finite;
}

double AllReduce::gradient_norm(const Contributions& from) {
  std::array own = {0.0};
  for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
    const bool updated = rules_[parameter].kind != Rule::Kind::none && Owner::is_used(from, parameter);
    if (updated) own[0] += owner_.squared_norm(from, parameter);
  }
  fence(own, per_rank_);
  return std::sqrt(std::accumulate(per_rank_.begin(), per_rank_.end(), 0.0));
}

void AllReduce::update(const Contributions& from, double scale) {
  const bool overlap = overlap_forward_ && replicas_.any_far();
  net::Regions& regions = communicator_->engine().regions();
  regions.synchronise();
  std::size_t first = 0;
  for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
    if (rules_[parameter].kind != Rule::Kind::none && Owner::is_used(from, parameter)) {
      owner_.update(from, parameter, rules_[parameter], scale, state_);
      regions.synchronise();
    }
    const std::size_t staged = arena_.offsets()[parameter + 1] - arena_.offsets()[first];
    if (overlap && (staged > arena_.bytes() / kStages || parameter + 1 == arena_.size())) {
      stages_.push_back({first, communicator_->start(communicator_->fence(number_))});
      first = parameter + 1;
    }
  }
  // Neighbours read this worker's gradients in place, so they must be done before it may write new ones.
  overlap ? neighbours_.barrier() : fence();
}

void AllReduce::fence(const Buffer& input, const Buffer& output) {
  communicator_->run(communicator_->fence(number_, input, output));
}

void AllReduce::retire() {
  retired_ = true;
  buffers_.let_go();
}

void AllReduce::wait_for_weights(std::size_t parameter) {
  for (; !stages_.empty() && stages_.front().first <= parameter; stages_.pop_front()) stages_.front().arrival.wait();
}

OptimizerState& AllReduce::optimizer_state() {
  wait_for_all_weights();
  return state_;
}

void AllReduce::save(const std::filesystem::path& folder, TrainingState state) {
  if (group_.rank() != 0) return;
  state.optimizer = &optimizer_state();
  state.rules = rules_;
  state.step = steps_;
  save_checkpoint(folder, state);
}

std::string AllReduce::load(const std::filesystem::path& folder, TrainingState state) {
  state.optimizer = &optimizer_state();
  state.rules = rules_;
  load_checkpoint(folder, group_, state);
  steps_ = state.step;
  buffers_.remember();
  return std::move(state.extra);
}

}  // namespace covey
