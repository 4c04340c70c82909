#include <bit>

#include "async/asynchronous.h"
#include "async/deltas.h"

namespace covey {
namespace {

// Every group steps on a whole model of its own, and masters an even share of the chunks in the server beside it. In
// the background it pushes each chunk's change to that chunk's master, which adds it and answers with the sum of all.
//
// Until they hear of each other, groups all correct the same error, and the sum of their corrections overshoots it. So
// a group then moves its own weights by a *gain* times each update, as if the others had made the same one. It still
// pushes the updates themselves, and at the most gain their sum is the mean of where the groups went.
class DistributedHogwild final : public Asynchronous {
 public:
  DistributedHogwild(const Group& group, const ModelDescription& model, const Configuration& options)
      : Asynchronous(group, model, options, {.saves_own_weights = true}), every_(options.exchange_every.value_or(0)) {
    connect({}, model);
    deltas_ = std::make_unique<Deltas>(arena_.data(Arena::weights), *mirror_, chunks(), arena_.is_sparse());
    trips_.resize(chunks().size());
    if (groups_.leads()) remote_->set_rules(outer_rules(arena_.size()));
  }
  ~DistributedHogwild() override { disconnect(); }

 private:
  struct Trip {
    enum class Stage : std::uint8_t { home, queued, sent, landed } stage = Stage::home;
    std::int64_t merged_at = 0;
  };
  using Stage = Trip::Stage;

  [[nodiscard]] std::vector<Rule> local_rules() const override {
    std::vector<Rule> rules = rules_;
    for (Rule& rule : rules) rule.lr *= gain_;
    return rules;
  }
  [[nodiscard]] std::vector<Rule> server_rules() const override { return outer_rules(arena_.size()); }

  // A change is taken only when the link has room for it, but never in the middle of an update.
  void before_step() override { remote_->client().hold_pushes(true); }

  void exchange(StepResult& /*result*/) override {
    ++taken_;
    choose_gain();
    remote_->client().hold_pushes(false);
    for (std::size_t chunk = 0; chunk < trips_.size(); ++chunk) {
      if (chunk_is_dormant(chunk)) continue;
      const auto lock = remote_->client().lock();
      merge_if_landed(chunk);
      // Each chunk has its own turn, so that the traffic is even.
      const auto turn = static_cast<std::int64_t>(chunk * every_ / trips_.size());
      if (trips_[chunk].stage == Stage::home && (every_ == 0 || (taken_ + turn) % every_ == 0)) send(chunk);
    }
  }

  void merge_if_landed(std::size_t chunk) {
    if (trips_[chunk].stage != Stage::landed) return;
    deltas_->merge(chunk);
    trips_[chunk] = {.merged_at = taken_};
    changed_[chunk] = 1;
  }

  void send(std::size_t chunk) {
    trips_[chunk].stage = Stage::queued;
    const auto fill = [this, chunk] {
      trips_[chunk].stage = Stage::sent;
      deltas_->snapshot(chunk);
      return deltas_->change(chunk, 1 / gain_);
    };
    remote_->push(chunk, 1, fill, *mirror_, [this, chunk] { trips_[chunk].stage = Stage::landed; });
  }

  // The gain is a power of two, so that scaling by it rounds nothing.
  void choose_gain() {
    const auto lock = remote_->client().lock();
    double age = 0;
    double awake = 0;
    for (std::size_t chunk = 0; chunk < trips_.size(); ++chunk) {
      if (chunk_is_dormant(chunk)) {
        trips_[chunk].merged_at = taken_;
        continue;
      }
      age += static_cast<double>(taken_ - trips_[chunk].merged_at);
      ++awake;
    }
    age /= std::max(awake, 1.0);
    const double lag = std::max(2 * age, static_cast<double>(every_));
    const double most = std::bit_floor(static_cast<unsigned>(groups_.groups()));
    constexpr double kStepsPerGain = 0.4;  // Measured: four groups learn best at full gain even two steps apart.
    double gain = gain_;
    while (gain < most && lag > gain * kStepsPerGain) gain *= 2;
    while (gain > 1 && 4 * lag < gain * kStepsPerGain) gain /= 2;
    for (std::size_t chunk = 0; gain != gain_ && chunk < trips_.size(); ++chunk) {
      if (chunk_is_dormant(chunk)) continue;
      deltas_->scale_gains(chunk, trips_[chunk].stage >= Stage::sent, gain / gain_);
      changed_[chunk] = 1;
    }
    gain_ = gain;
  }

  void flush() override {
    remote_->client().hold_pushes(false);
    if (resting_) return;
    remote_->wait_for_pushes();
    for (std::size_t chunk = 0; chunk < trips_.size(); ++chunk) {
      if (chunk_is_dormant(chunk)) continue;
      const auto lock = remote_->client().lock();
      merge_if_landed(chunk);
      send(chunk);
    }
    remote_->wait_for_pushes();
    std::ranges::fill(trips_, Trip{});
    taken_ = 0;
  }

  std::int64_t every_;
  std::int64_t taken_ = 0;
  std::unique_ptr<Deltas> deltas_;
  std::vector<Trip> trips_;  // Each chunk has one, and the client's lock guards them.
};

}  // namespace

std::unique_ptr<Resumable> make_distributed_hogwild(const Group& group, const ModelDescription& model,
                                                    const Configuration& options) {
  return std::make_unique<DistributedHogwild>(group, model, options);
}

}  // namespace covey
