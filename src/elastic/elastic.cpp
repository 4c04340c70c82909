#include "elastic/elastic.h"

#include <cmath>
#include <numeric>

#include "async/asynchronous.h"
#include "base/fault_point.h"
#include "base/log.h"
#include "base/termination.h"
#include "config/agreement.h"
#include "group/init.h"
#include "group/on_rank.h"
#include "state/checkpoint_mirror.h"

namespace covey {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr std::string_view kChangeIsDue = "a worker or a server joins";

Group first_of(const Group& group, int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return group.subgroup(ranks);
}

}  // namespace

void mark_job_as_federated(const Group& group) {
  const std::optional<GroupOptions>& job = group.communicator()->job;
  if (!job || group.rank() != 0) return;
  try {
    connect_to_store(*job)->put(store::Table::live, JobKeys(job->job).federated, "");
  } catch (const store::Unavailable& error) {
    log("this job restarts as a whole if a client fails, since its store is out of reach: ", error.what());
  }
}

Elastic::Elastic(const Group& world, const ModelDescription& model, Configuration config)
    : world_(world),
      job_(world.communicator()->job.value_or(GroupOptions())),
      config_(std::move(config)),
      exact_(is_synchronous(config_)),
      summary_(summarise(model, config_)),
      kept_(model),
      membership_(std::make_shared<Membership>(job_)),
      group_(first_of(world, world.size())),
      rules_(kept_.arena.size()),
      is_new_(job_.joins),
      is_current_(!job_.joins) {
  checkpoint_mirror::start_using();
  kept_.replication.before_vote = [this] { check_for_changes(); };
  kept_.replication.change_is_due = [this] {
    if (!is_new_) membership_->wait_for_lease();
    return !is_new_ && membership_->change_is_due();
  };
  inner_ = build(group_, is_new_);
  kept_.remember_buffers();
  if (!is_new_) {
    membership_->found(group_, exact_);
    follow_chief();
  }
  world_.communicator()->become_elastic([weak = std::weak_ptr(membership_)] {
    if (const auto membership = weak.lock()) membership->withdraw();
  });
}

Elastic::~Elastic() {
  if (!group_.communicator()->engine().is_forked_copy()) leave();
}

void Elastic::leave() {
  if (!std::exchange(rests_, false) || !is_current_ || std::uncaught_exceptions() > 0) return;
  const auto log_errors_of = [](const auto& action) {
    try {
      action();
    } catch (const std::exception& error) {
      log(error.what());
    }
  };
  log_errors_of([&] { secure_last_save(); });
  log_errors_of([&] { checkpoint_mirror::flush(); });
  log_errors_of([&] { membership_->end_job(); });
}

// In a later generation, the options must fit whoever is left.
std::unique_ptr<Resumable> Elastic::build(const Group& group, bool is_later) const {
  Configuration options = config_;
  ModelDescription model = kept_.model;
  if (is_later) {
    if (group.communicator()->engine().settings().servers.empty() && may_use_servers_apart(options))
      options.servers = "beside";
    if (options.backup_workers >= group.size()) options.backup_workers = group.size() - 1;
    if (!exact_ && is_synchronous(options)) options.staleness = 1;
    options.warm_start.reset();
    model.has_same_weights = exact_ && group.size() > 1;
  }
  if (!exact_) return make_asynchronous(group, model, options);
  return std::make_unique<SyncStep>(group, model, options, [&](Worker& worker, LocalGradients& gradients) {
    return replicate(make_host_owners(worker, gradients, model, options), worker, gradients, kept_.replication);
  });
}

// Returns false if the generation is broken, or breaks during `action`.
bool Elastic::attempt(const std::function<void()>& action) {
  if (broken_since_ || is_new_) return false;
  try {
    action();
    return true;
  } catch (const PeerError& error) {
    break_off(error.what());
    return false;
  }
}

void Elastic::break_off(const std::string& reason) {
  broken_since_ = Clock::now();
  net::ProgressEngine& engine = group_.communicator()->engine();
  engine.fail_through_peer(reason);
  engine.close();
  if (!reason.ends_with(kChangeIsDue)) log(reason);
}

void Elastic::check_for_changes() {
  if (is_new_) return;
  membership_->wait_for_lease();
  if (membership_->change_is_due()) throw PeerError(std::string(kChangeIsDue));
}

Strategy::Parts Elastic::parts() {
  Parts own = inner_->parts();
  own.arena = &kept_.arena;
  own.recovery = this;
  return own;
}

Strategy::Status Elastic::status() const {
  Status own = inner_->status();
  own.steps = progress_.steps;
  return own;
}

void Elastic::set_samples(double samples) {
  attempt([&] { inner_->set_samples(samples); });
}

std::vector<PassReport> Elastic::weigh_pass(const PassReport& own) {
  std::vector<PassReport> reports;
  attempt([&] { reports = inner_->weigh_pass(own); });
  return reports;
}

void Elastic::secure() {
  if (point().is_whole()) return;
  if (!attempt([&] { point().complete(*kept_.replication.worker, rules_, progress_.steps); })) go_back();
}

void Elastic::go_back() {
  went_back_from_ = std::exchange(progress_.steps, point().roll_back());
  deferred_.clear();
}

// The error may come after the program's last line, where nothing would report it.
void Elastic::give_up_lost_steps() const {
  const std::string reason =
      cat("a stage of the pipeline was lost after its loop had ended, and with it the steps after step ",
          progress_.steps, "; resume from the last checkpoint");
  fail_at_exit();
  log(reason);
  fail(reason);
}

void Elastic::reduce_gradients() {
  attempt([&] { inner_->reduce_gradients(); });
}

void Elastic::set_rules(std::vector<Rule> rules) {
  inner_->set_rules(rules);
  rules_ = std::move(rules);
}

void Elastic::move_buffers(std::span<const std::span<std::byte>> places) {
  inner_->move_buffers(places);
  kept_.move_buffers(places);
}

void Elastic::retire() {
  retired_ = true;
  inner_->retire();
  kept_.let_buffers_go();
}

StepResult Elastic::count(StepResult result) {
  ++progress_.steps;
  // The chief has taken part in this step, so it is past its saves of the last one.
  deferred_.clear();
  failed_save_.clear();
  may_lack_save_ = false;
  kept_.remember_buffers();
  // Two workers keep a copy of what the servers hold, in case a server and one of them are lost together.
  if (!exact_ && group_.rank() < 2) attempt([&] { kept_.copy_state_if_due(*inner_); });
  return result;
}

StepResult Elastic::step() {
  take_part();
  rests_ = false;
  kept_.replication.steps = progress_.steps;
  StepResult result;
  const bool done = attempt([&] {
    if (!exact_) check_for_changes();
    result = inner_->step();
  });
  if (done) return count(result);
  return (must_recover() ? std::nullopt : settle_step(false))
      .value_or(StepResult{.committed = false, .applied = false, .loss = kNaN, .gradient_norm = kNaN});
}

// Returns the step's result if it counts. If not, `turn_` says how to go on.
std::optional<StepResult> Elastic::settle_step(bool finishing) {
  if (!point().is_whole()) return go_back(), std::nullopt;
  if (exact_ && inner_->steps() > progress_.steps) return count(inner_->outcome());  // It failed after the update.
  const bool has_voted = kept_.replication.has_voted;
  turn_ = membership_->agree({progress_, has_voted, finishing});
  if (turn_ != Turn::catch_up || membership_->roster().progress.steps == progress_.steps || !exact_)
    return std::nullopt;
  turn_.reset();
  // The others cannot have applied an update without this worker's vote.
  if (!has_voted) return count({.applied = false, .loss = kNaN, .gradient_norm = kNaN});
  kept_.replication.apply();
  return count(inner_->outcome());
}

std::optional<StepResult> Elastic::stand_in() {
  if (is_new_ || (!is_current_ && !coming_)) return std::nullopt;
  take_part();
  for (std::optional<StepResult> result;;) {
    // Once all have met, the others may exit. Until then they can make a save again that is only on this disk.
    checkpoint_mirror::flush();
    kept_.replication.steps = progress_.steps;
    if (attempt([&] { result = inner_->stand_in(); }) && result) return count(*result);
    secure();
    if (went_back_from_) give_up_lost_steps();
    if (auto settled = broken_since_ && !turn_ ? settle_step(true) : std::nullopt) return settled;
    if (!broken_since_ || turn_ == Turn::catch_up) break;
    if (!regroup({})) return std::nullopt;
    take_part();
  }
  turn_.reset();
  ++progress_.rests;
  if (!exact_) kept_.remember_buffers();
  rests_ = true;
  if (retired_) leave();
  return std::nullopt;
}

std::string Elastic::recover(const Describe& describe) {
  if (auto snapshot = regroup(describe)) return std::move(*snapshot);
  log("the job has ended without the worker on ", job_.host);
  membership_->withdraw();
  end_process(0);
}

// Returns nothing if this worker is left out of the next generation.
std::optional<std::string> Elastic::regroup(const Describe& describe) {
  if (!broken_since_) broken_since_ = Clock::now();
  while (true) {
    const Progress own{has_state_ ? progress_.steps : -1, progress_.rests};
    const Turn turn = turn_ ? *turn_ : membership_->agree({own, false, !describe});
    turn_.reset();
    if (turn == Turn::left_out) {
      stand_apart();
      return std::nullopt;
    }
    if (turn == Turn::catch_up) {
      const Progress& furthest = membership_->roster().progress;
      progress_.rests = furthest.rests;
      if (went_back_from_ && point().catch_up(furthest.steps)) progress_.steps = furthest.steps;
      continue;
    }
    std::optional<Group> fresh;
    try {
      return enter(fresh.emplace(membership_->connect()), describe);
    } catch (const PeerError& error) {
      if (fresh) fresh->communicator()->engine().fail_through_peer(error.what());
      log(error.what());
    }
    fresh.reset();
    membership_->test_links();
  }
}

std::string Elastic::enter(const Group& fresh, const Describe& describe) {
  const Roster& roster = membership_->roster();
  const Group group = first_of(fresh, fresh.size());
  const bool holds_state = group.rank() < roster.holders;
  fault_point(FaultPoint::join_connected);
  check_model_of_rank_zero(group, summary_);
  std::array<std::int64_t, 1> source = {describe && holds_state ? group.rank() : group.size()};
  group.all_reduce(source, Op::min);
  const auto describe_all = [&] { return describe(roster.holders < group.size()); };
  std::string snapshot = source[0] < group.size() ? on_rank(group, static_cast<int>(source[0]), describe_all) : "";
  fault_point(FaultPoint::join_described);

  if (!holds_state) {
    has_state_ = is_current_ = false;
    deferred_.clear();
    membership_->give_up_state();
  }
  kept_.prepare_for_generation();
  // Survivors of a synchronous step have the same bits already.
  std::vector<int> takers = {0};
  for (int rank = exact_ ? roster.holders : 1; rank < group.size(); ++rank) takers.push_back(rank);
  if (takers.size() > 1 && std::ranges::count(takers, group.rank()) > 0)
    kept_.hand_over(group.subgroup(takers), exact_);
  fault_point(FaultPoint::join_handed_over);
  std::unique_ptr<Resumable> inner = build(group, true);
  inner->set_rules(rules_);
  inner->resume(*kept_.carried, roster.progress.steps);
  inner->gradients().hold(gradients().holds());
  inner->requests().stop = requests().stop;
  if (retired_) inner->retire();
  group.barrier();
  fault_point(FaultPoint::join_built);

  inner_ = std::move(inner);
  group_ = group;
  coming_ = fresh;
  progress_ = roster.progress;
  kept_.remember_buffers();
  has_state_ = true;
  membership_->settle();
  if (group.rank() == 0) {
    log("going on with ", counted(group.size(), "worker"), " from step ", progress_.steps + 1,
        roster.holders < group.size() ? cat(", ", group.size() - roster.holders, " of them new") : "", ", after ",
        fixed(seconds_since(broken_since_.value_or(Clock::now())), 2), " s");
  }
  if (group.rank() == 0 && went_back_from_ > progress_.steps)
    log("the pipeline has lost a stage, so it redoes ", counted(went_back_from_.value_or(0) - progress_.steps, "step"));
  went_back_from_.reset();
  broken_since_.reset();
  // A worker that joins is at an earlier point of its program than those that have just come from a step.
  if (holds_state && !is_new_) {
    world_.communicator()->follow(*first_of(fresh, roster.holders).communicator());
  } else {
    stand_apart();
  }
  follow_chief();
  is_new_ = false;
  if (group.rank() == 0) write_deferred();
  return snapshot;
}

void Elastic::stand_apart() {
  is_current_ = false;
  world_.communicator()->follow(*connect_alone(job_).communicator());
}

void Elastic::take_part() {
  if (!coming_) return;
  world_.communicator()->follow(*coming_->communicator());
  coming_.reset();
  is_current_ = true;
}

}  // namespace covey
