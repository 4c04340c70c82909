#include "async/asynchronous.h"

#include <cmath>

#include "kernels/reduce.h"
#include "plan/shares.h"
#include "state/same_weights.h"

namespace covey {
namespace {

using server::Signal;

Configuration without_shares(Configuration options) {
  options.shares.clear();
  return options;
}

}  // namespace

// Marks Covey's own calls, whose waits are no sign that the caller has turned to something else.
class Asynchronous::Busy {
 public:
  explicit Busy(Asynchronous& strategy) : strategy_(strategy) {
    const auto lock = strategy.remote_->client().lock();
    strategy.busy_ = true;
    if (std::exchange(strategy.away_, false)) strategy.remote_->tell(Signal::back);
  }
  Busy(const Busy&) = delete;
  Busy& operator=(const Busy&) = delete;
  ~Busy() {
    const auto lock = strategy_.remote_->client().lock();
    strategy_.busy_ = false;
  }

 private:
  Asynchronous& strategy_;
};

Asynchronous::Asynchronous(const Group& group, const ModelDescription& model, const Configuration& options,
                           Traits traits)
    : groups_(group, static_cast<int>(options.group_size.value_or(1))),
      team_(groups_.own_group()),
      options_(options),
      traits_(traits),
      buffers_(group, model.buffers),
      inner_(team_, model, without_shares(options)),
      arena_(inner_.arena()),
      gradients_(inner_.gradients()),
      prints_(arena_),
      rules_(arena_.size()),
      number_(group.communicator()->next_optimizer()) {
  options_.shares = normalise_shares(options.shares, group.size());
}

void Asynchronous::connect(server::Spec spec, const ModelDescription& model) {
  spec.tensors = extents_of(arena_, model);
  is_dormant_ = make_frozen_dormant(groups_.group, arena_, spec.tensors);
  use(groups_.open(std::move(spec), groups_.find_servers(options_)));
  Asynchronous::adopt_weights();
}

void Asynchronous::use(std::unique_ptr<server::Remote> remote) {
  remote_ = std::move(remote);
  copy_ = traits_.mirrors_in_arena ? arena_.memory(Arena::weights)
                                   : net::Memory::make_private(chunks().bytes, arena_.is_sparse());
  mirror_ = std::make_unique<server::Mirror>(copy_->data(), chunks());
  server_state_ = std::make_unique<ServerState>(arena_, *remote_);
  changed_.resize(chunks().size());
  if (!groups_.leads()) return;
  // A worker in a barrier or an evaluation's all-reduce may be waiting for workers that the servers hold back for it.
  // It tells the servers that it is away, so that they stop waiting.
  remote_->client().set_tick([this, &engine = team_.communicator()->engine()] {
    const bool away = !busy_ && engine.is_inside_call();
    if (std::exchange(away_, away) != away) remote_->tell(away ? Signal::away : Signal::back);
  });
}

void Asynchronous::disconnect() {
  if (remote_) remote_->close();
}

Strategy::Parts Asynchronous::parts() {
  Parts own = inner_.parts();
  own.habits = nullptr;
  return own;
}

void Asynchronous::set_samples(double samples) {
  const Busy busy(*this);
  inner_.set_samples(samples);
}

std::vector<PassReport> Asynchronous::weigh_pass(const PassReport& own) {
  const Busy busy(*this);
  return inner_.weigh_pass(own);
}

void Asynchronous::reduce_gradients() {
  const Busy busy(*this);
  inner_.reduce_gradients();
  if (groups_.leads() && !traits_.pushes_gradients) rouse_those_with_gradients();  // The caller's update comes next.
}

void Asynchronous::set_batch(double rows, double total, Sampler* sampler) {
  if (sampler != nullptr) sampler->fix_shares();
  const auto& shares = sampler != nullptr ? sampler->latest_shares() : options_.shares;
  double of_team = 0;
  for (int member = 0; member < team_.size() && std::ssize(shares) == groups_.group.size(); ++member)
    of_team += shares[groups_.group.rank() - team_.rank() + member];
  inner_.set_batch(rows, total == 0 ? 0 : std::max({1.0, rows, team_.size() == 1 ? 0 : total * of_team}), nullptr);
}

void Asynchronous::set_rules(std::vector<Rule> rules) {
  if (rules.size() != arena_.size()) fail(rules.size(), " rules were given for ", arena_.size(), " parameters");
  std::ranges::for_each(rules, validate);
  rules_ = std::move(rules);
}

void Asynchronous::move_buffers(std::span<const std::span<std::byte>> places) {
  buffers_.move(places);
  inner_.move_buffers(places);
}

void Asynchronous::retire() {
  retired_ = true;
  buffers_.let_go();
  inner_.retire();
}

StepResult Asynchronous::step() {
  const Busy busy(*this);
  remote_->client().check("step()");
  if (traits_.pushes_gradients) refuse_edits();
  if (resting_) wake();
  inner_.set_rules(local_rules());
  if (traits_.pushes_gradients && team_.size() > 1) inner_.reduce_gradients();
  if (groups_.leads()) {
    rouse_those_with_gradients();
    if (!traits_.pushes_gradients) look_for_an_edit();
    before_step();
  }
  return finish_step(inner_.step());
}

StepResult Asynchronous::finish_step(StepResult result) {
  resting_ = false;
  samples_ += result.samples;
  if (!retired_) finite_buffers_.restore_spoiled(!result.applied);
  server_state_->begin_use();
  if (groups_.leads()) {
    if (result.stop && !stopped_ && !options_.chief)
      remote_->ask_all_to_stop();  // A client that dialled in just leaves.
    rouse_those_with_gradients();  // A leader that stood in has only now seen its group's.
    exchange(result);
    result.stop = result.stop || remote_->client().was_told_to_stop();
  }
  pass_on(result);
  if (!retired_) finite_buffers_.remember();
  stopped_ = result.stop;
  if (traits_.pushes_gradients) note_weights();
  return result;
}

void Asynchronous::pass_on(StepResult& result) {
  if (team_.size() == 1) return;
  std::array<double, 5> news = {gain_, result.gradient_norm, result.applied ? 1.0 : 0, result.late ? 1.0 : 0,
                                result.stop ? 1.0 : 0};
  team_.broadcast(news);
  if (!groups_.leads()) gain_ = news[0];  // The leader's client thread may be reading it.
  result.gradient_norm = news[1];
  result.applied = news[2] != 0;
  result.late = news[3] != 0;
  result.stop = news[4] != 0;
  team_.broadcast(changed_);
  for (std::size_t first = 0, end = 0; first < changed_.size(); first = ++end) {
    while (end < changed_.size() && std::exchange(changed_[end], 0) != 0) ++end;
    if (end > first) team_.broadcast(std::span(weights_of(first), weights_of(end - 1) + chunks()[end - 1].bytes));
  }
}

std::optional<StepResult> Asynchronous::stand_in() {
  if (resting_ && stopped_) return std::nullopt;  // All have agreed to stop, and some may have gone on to save.
  const Busy busy(*this);
  if (groups_.leads()) before_step();
  if (const auto result = inner_.stand_in()) return finish_step(*result);
  if (!retired_) finite_buffers_.restore_spoiled(false);  // The program may have skipped a bad batch's step itself.
  come_to_rest();
  if (!retired_) finite_buffers_.remember();
  return std::nullopt;
}

void Asynchronous::come_to_rest() {
  if (groups_.leads()) {
    if (!resting_ && !traits_.pushes_gradients) rouse_all_edited();
    flush();
    remote_->tell(Signal::rest);
  }
  Meeting meeting;
  while ((meeting = meet(Purpose::rest)).adopts) adopt_weights();
  if (meeting.any_trained) {
    if (groups_.leads()) conclude();
    StepResult unused;
    pass_on(unused);
    merge_buffers();
    prints_.take_all();
  }
  if (groups_.leads()) round_ = remote_->ask(Signal::restart).round;
  resting_ = true;
  meet(Purpose::rest);
}

void Asynchronous::conclude() {
  remote_->fetch_all(*mirror_, [&](std::size_t tensor) { return is_exchanged(tensor) || is_dormant(tensor); });
  take_conclusion();
}

Asynchronous::Meeting Asynchronous::meet(Purpose purpose) {
  const std::array<std::uint8_t, 3> own = {purpose == Purpose::adopt, !resting_, stopped_};
  std::vector<std::uint8_t> all(own.size() * groups_.group.size());
  Communicator& communicator = *groups_.group.communicator();
  communicator.run(communicator.fence(number_, own, all));
  Meeting meeting;
  for (std::size_t at = 0; at < all.size(); at += own.size()) {
    meeting.adopts = meeting.adopts || all[at] != 0;
    meeting.any_trained = meeting.any_trained || all[at + 1] != 0;
    stopped_ = stopped_ || all[at + 2] != 0;
  }
  return meeting;
}

void Asynchronous::merge_buffers() {
  const Group& group = groups_.group;
  std::array own = {std::exchange(samples_, 0)};
  std::vector<double> samples(group.size());
  group.all_gather(own, samples);
  std::vector<std::uint8_t> flags(buffers_.size() * group.size());
  std::vector<std::span<const std::uint8_t>> by_rank;
  by_rank.reserve(group.size());
  for (int rank = 0; rank < group.size(); ++rank)
    by_rank.push_back(std::span(flags).subspan(rank * buffers_.size(), buffers_.size()));
  buffers_.find_changed(std::span(flags).subspan(group.rank() * buffers_.size(), buffers_.size()));
  group.all_gather(by_rank[group.rank()], flags);
  buffers_.merge(by_rank, samples);
}

// Weights that were changed at rest, as by load_state_dict(), were changed alike on all workers.
void Asynchronous::wake() {
  if (!prints_.any_changed()) return;
  meet(Purpose::adopt);
  adopt_weights();
}

void Asynchronous::adopt_weights() {
  take_weights_of_rank_zero(groups_.group, arena_);
  for (std::size_t chunk = 0; chunk < chunks().size() && !traits_.mirrors_in_arena; ++chunk) {
    if (!chunk_is_dormant(chunk))
      std::copy_n(weights_of(chunk), chunks()[chunk].bytes, mirror_->data + chunks()[chunk].offset);
  }
  if (remote_->seat() == 0)
    remote_->store_all(arena_.data(Arena::weights), [&](std::size_t tensor) { return !is_dormant(tensor); });
  prints_.take_all();
  groups_.group.barrier();
}

void Asynchronous::take(std::size_t chunk) {
  if (!traits_.mirrors_in_arena)
    std::copy_n(mirror_->data + chunks()[chunk].offset, chunks()[chunk].bytes, weights_of(chunk));
  changed_[chunk] = 1;
}

double Asynchronous::clip(StepResult& result) const {
  if (options_.clip_norm == 0) return 1;
  double sum = 0;
  for (std::size_t index = 0; index < arena_.size(); ++index) {
    const Tensor& tensor = arena_.parameter(index);
    if (is_trained(index) && gradients_.exists(index))
      sum += kernels::sum_of_squares(tensor.dtype, arena_.gradient(index), tensor.count());
  }
  result.gradient_norm = std::sqrt(sum);
  return clipping_factor(result.gradient_norm, options_.clip_norm);
}

void Asynchronous::refuse_edits() const {
  for (std::size_t index = 0; !resting_ && index < arena_.size(); ++index) {
    if (!is_trained(index) || !prints_.has_changed(index)) continue;
    fail(arena_.parameter(index).name, " was changed outside step(), and under ", options_.strategy,
         " the servers would undo that; call the optimizer's join() first, and make the change on every worker");
  }
}

void Asynchronous::note_weights() {
  for (std::size_t index = 0; index < arena_.size(); ++index) {
    if (is_trained(index)) prints_.take(index);
  }
}

std::unique_ptr<Resumable> make_asynchronous(const Group& group, const ModelDescription& model,
                                             const Configuration& options) {
  switch (preset_of(options)) {
    case Preset::parameter_server: return make_parameter_server(group, model, options);
    case Preset::downpour: return make_downpour(group, model, options);
    case Preset::hogwild: return make_hogwild(group, model, options);
    case Preset::distributed_hogwild: return make_distributed_hogwild(group, model, options);
    case Preset::local_sgd: return make_local_sgd(group, model, options);
    case Preset::federated: return make_federated(group, model, options);
    case Preset::automatic:
    case Preset::allreduce:
    case Preset::hybrid:
    case Preset::pipeline:
    case Preset::reduction_server: break;
  }
  fail("strategy ", options.strategy, " is synchronous");
}

}  // namespace covey
