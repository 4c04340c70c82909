#include "async/asynchronous.h"
#include "async/deltas.h"

namespace covey {
namespace {

using server::Signal;

// Streaming DiLoCo. Each *fragment* of the model has a round every `local_steps`, at an offset of its own. The servers
// give the groups' mean change to an outer optimizer, and its result is merged `overlap_steps` later.
class LocalSgd final : public Asynchronous {
 public:
  LocalSgd(const Group& group, const ModelDescription& model, const Configuration& options)
      : Asynchronous(group, model, options, {.saves_own_weights = true}),
        local_steps_(options.local_steps.value_or(kDefaultLocalSgdSteps)),
        fragments_(options.fragments.value_or(std::min(local_steps_, kDefaultFragments))),
        overlap_steps_(options.overlap_steps.value_or(local_steps_ / fragments_)),
        samples_(fragments_) {
    if (fragments_ > local_steps_)
      fail("fragments is ", fragments_, "; it must be at most local_steps, ", local_steps_);
    if (overlap_steps_ > local_steps_ / fragments_) {
      fail("overlap_steps is ", overlap_steps_, "; it must be at most local_steps / fragments, ",
           local_steps_ / fragments_);
    }
    connect({.waiting = {.kind = server::Waiting::Kind::rounds}, .codec = options.compression}, model);
    deltas_ = std::make_unique<Deltas>(arena_.data(Arena::weights), *mirror_, chunks(), arena_.is_sparse());
  }
  ~LocalSgd() override { disconnect(); }

 private:
  static constexpr std::int64_t kDefaultFragments = 4;

  struct Flight {
    std::int64_t fragment = 0;
    std::int64_t due = 0;
    double samples = 0;
    std::vector<bool> is_dormant;  // By parameter, as it was at the launch.
    bool late = false;             // The client's lock guards these two.
    std::optional<std::size_t> unanswered;
  };

  [[nodiscard]] std::vector<Rule> server_rules() const override {
    return outer_rules(arena_.size(), options_.outer_lr.value_or(0.7), options_.outer_momentum.value_or(0.9));
  }

  [[nodiscard]] std::int64_t fragment_of(std::size_t chunk) const {
    return static_cast<std::int64_t>(chunks()[chunk].offset * fragments_ / chunks().bytes);
  }

  [[nodiscard]] std::vector<std::size_t> chunks_of(std::int64_t fragment) const {
    std::vector<std::size_t> own;
    for (std::size_t chunk = 0; chunk < chunks().size(); ++chunk) {
      if (fragment_of(chunk) == fragment) own.push_back(chunk);
    }
    return own;
  }

  void exchange(StepResult& result) override {
    for (double& samples : samples_) samples += result.samples;
    ++taken_;
    if (flight_ && flight_->due == taken_) land();
    if (taken_ * fragments_ / local_steps_ > (taken_ - 1) * fragments_ / local_steps_) launch();
    if (overlap_steps_ == 0) land();
  }

  void launch() {
    const std::int64_t fragment = round_ % fragments_;
    flight_ =
        std::make_unique<Flight>(fragment, taken_ + overlap_steps_, std::exchange(samples_[fragment], 0), is_dormant_);
    for (const std::size_t chunk : chunks_of(fragment)) {
      if (!chunk_is_dormant(chunk)) deltas_->snapshot(chunk);
    }
    remote_->set_rules(server_rules());
    remote_->ask(Signal::arrive, round_, [this](const server::Verdict& verdict) { push(verdict); });
  }

  // This runs on the client's thread, so that a round goes on whatever the worker does meanwhile.
  void push(const server::Verdict& verdict) {
    Flight& flight = *flight_;
    flight.late = verdict.members.empty();
    round_ = verdict.round + (flight.late ? 0 : 1);
    const auto own = flight.late ? std::vector<std::size_t>() : chunks_of(flight.fragment);
    flight.unanswered = own.size() + 1;
    const auto count_answer = [this, &flight, round = verdict.round] {
      flight.unanswered = flight.unanswered.value_or(1) - 1;
      if (flight.unanswered == 0U && !flight.late) remote_->tell(Signal::done, round);
    };
    remote_->set_members(verdict.members);
    for (const std::size_t chunk : own) {
      const auto fill = [this, chunk] { return deltas_->encoded_change(chunk, options_.compression); };
      flight.is_dormant[chunks()[chunk].tensor] ? push_nothing(chunk, flight.samples, count_answer)
                                                : remote_->push(chunk, flight.samples, fill, *mirror_, count_answer);
    }
    count_answer();
  }

  void land() {
    if (!flight_) return;
    remote_->client().wait([&] { return flight_->unanswered.has_value(); }, "a wait for a round of local-sgd",
                           net::Meter::gate);
    remote_->client().wait([&] { return flight_->unanswered == 0U; }, "a round of local-sgd");
    const auto flight = std::move(flight_);
    if (flight->late) {  // It was not waited for, so its change goes with its next round.
      samples_[flight->fragment] += flight->samples;
      return;
    }
    for (const std::size_t chunk : chunks_of(flight->fragment)) {
      if (flight->is_dormant[chunks()[chunk].tensor]) continue;
      deltas_->merge(chunk);
      changed_[chunk] = 1;
    }
  }

  void flush() override { land(); }

  void adopt_weights() override {
    deltas_->forget_residuals();
    Asynchronous::adopt_weights();
  }

  // The changes that remain are plainly averaged, since the outer momentum is meant for rounds of full length.
  void conclude() override {
    remote_->set_rules(outer_rules(arena_.size()));
    remote_->set_members(groups_.all_seats());
    for (std::size_t chunk = 0; chunk < chunks().size(); ++chunk) {
      const bool has_change = !chunk_is_dormant(chunk);
      if (has_change) deltas_->snapshot(chunk);
      const auto fill = [this, chunk, has_change] { return has_change ? deltas_->change(chunk) : server::Message{}; };
      remote_->push(chunk, samples_[fragment_of(chunk)], fill, *mirror_);
    }
    remote_->wait_for_pushes();
    take_conclusion();
    std::ranges::fill(samples_, 0);
    taken_ = 0;
  }

  std::int64_t local_steps_;
  std::int64_t fragments_;
  std::int64_t overlap_steps_;
  std::vector<double> samples_;  // Each fragment's samples since its last round.
  std::int64_t taken_ = 0;
  std::unique_ptr<Deltas> deltas_;
  std::unique_ptr<Flight> flight_;
};

}  // namespace

std::unique_ptr<Resumable> make_local_sgd(const Group& group, const ModelDescription& model,
                                          const Configuration& options) {
  return std::make_unique<LocalSgd>(group, model, options);
}

}  // namespace covey
