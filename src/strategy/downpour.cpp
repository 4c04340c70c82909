#include "strategy/asynchronous.h"

namespace covey {
namespace {

using server::Signal;

// A group adds up its gradients and pushes their sum every `n_push` steps, and asks for the weights every `n_fetch`.
// Both travel during its next steps, and it waits only if the last ones are still on their way when the next are due.
class Downpour final : public Asynchronous {
 public:
  Downpour(const Group& group, const ModelDescription& model, const TrainingOptions& options)
      : Asynchronous(group, model, options, {.pushes_gradients = true}),
        n_fetch_(options.n_fetch.value_or(1)),
        n_push_(options.n_push.value_or(1)),
        warm_start_(options.warm_start.value_or(0)),
        peak_rates_(arena_.size()) {
    refuse_own_optimizer(model);
    connect({.waiting = {.warm_start = warm_start_}}, model);
    for (Sums& sums : sums_) sums = {net::Memory::make_private(arena_.bytes()), std::vector<bool>(arena_.size())};
    landed_.resize(chunks().size());
  }
  ~Downpour() override { disconnect(); }

 private:
  struct Sums {
    std::shared_ptr<net::Memory> values;
    std::vector<bool> exists;
  };

  // Where every step's weights are fetched, a local step would be overwritten at once.
  [[nodiscard]] std::vector<Rule> local_rules() const override {
    return n_fetch_ == 1 ? std::vector<Rule>(rules_.size()) : rules_;
  }

  // Another optimizer's rate means nothing to Adagrad, but its schedule does, and so does a rate of 0.
  [[nodiscard]] std::vector<Rule> server_rules() const override {
    constexpr double kDefaultRate = 0.01;
    std::vector<Rule> rules = rules_;
    for (std::size_t index = 0; index < rules.size(); ++index) {
      const Rule own = rules[index];
      if (own.kind == Rule::Kind::none || (own.kind == Rule::Kind::adagrad && !options_.server_lr)) continue;
      const double schedule = own.lr == 0 ? 0 : own.lr / std::max(own.lr, peak_rates_[index]);
      rules[index] = Adagrad{.lr = options_.server_lr.value_or(kDefaultRate) * schedule,
                             .weight_decay = own.kind == Rule::Kind::adamw ? 0 : own.weight_decay};
      rules[index].maximize = own.maximize;
    }
    return rules;
  }

  void exchange(StepResult& result) override {
    for (std::size_t index = 0; index < rules_.size(); ++index)
      peak_rates_[index] = std::max(peak_rates_[index], rules_[index].lr);
    if (warm_start_ > 0 && steps() == 1 && remote_->seat() > 0) {
      remote_->ask(Signal::arrive);
      result.late = std::exchange(result.applied, false);
      return conclude();
    }
    if (result.applied) add_gradients(clip(result));
    const bool fetches = ++taken_ % n_fetch_ == 0;
    if (taken_ % n_push_ == 0) {
      push(fetches);
    } else if (fetches) {
      remote_->wait_for_pulls();
      for_trained_chunks(
          [&](std::size_t chunk) { remote_->fetch(chunk, *mirror_, [this, chunk] { landed_[chunk] = 1; }); });
    }
    for_trained_chunks([&](std::size_t chunk) {
      const auto lock = remote_->client().lock();
      if (std::exchange(landed_[chunk], 0) != 0) take(chunk);
    });
    if (steps() <= warm_start_ && remote_->seat() == 0)
      remote_->tell(Signal::done, steps() == warm_start_ ? warm_start_ : 0);
  }

  void flush() override {
    if (std::ranges::count(sums_[0].exists, true) > 0) push(false);
    remote_->wait_for_pushes();
    remote_->wait_for_pulls();
    std::ranges::fill(landed_, 0);
    taken_ = 0;
  }

  template <class Body>
  void for_trained_chunks(Body body) const {
    for (std::size_t chunk = 0; chunk < chunks().size(); ++chunk) {
      if (is_trained(chunks()[chunk].tensor)) body(chunk);
    }
  }

  void add_gradients(double scale) {
    Sums& sums = sums_[0];
    for (std::size_t index = 0; index < arena_.size(); ++index) {
      if (!is_trained(index) || !has_gradient(index)) continue;
      const DType dtype = arena_.parameter(index).dtype;
      const std::size_t bytes = arena_.offsets()[index + 1] - arena_.offsets()[index];
      std::byte* const sum = sums.values->data() + arena_.offsets()[index];
      const std::array terms = {kernels::Term{arena_.gradient(index), scale}, kernels::Term{sum, 1}};
      kernels::combine({dtype, bytes / size_of(dtype), Op::sum, std::span(terms).first(sums.exists[index] ? 2 : 1)},
                       std::array{sum});
      sums.exists[index] = true;
    }
  }

  void push(bool fetches) {
    remote_->wait_for_pushes();
    remote_->set_rules(server_rules());
    std::swap(sums_[0], sums_[1]);
    sums_[0].exists.assign(arena_.size(), false);
    for_trained_chunks([&](std::size_t index) {
      const server::Chunk& chunk = chunks()[index];
      const auto fill = [&chunk, exists = static_cast<bool>(sums_[1].exists[chunk.tensor]),
                         sum = sums_[1].values->data() + chunk.offset] {
        return exists ? chunk.pack_gradient(sum) : server::Message{};
      };
      fetches ? remote_->push(index, 1, fill, *mirror_, [this, index] { landed_[index] = 1; })
              : remote_->push(index, 1, fill, [](const server::Message&) {});
    });
  }

  std::int64_t n_fetch_;
  std::int64_t n_push_;
  std::int64_t warm_start_;
  std::int64_t taken_ = 0;
  std::vector<double> peak_rates_;
  std::array<Sums, 2> sums_;          // One that fills, and one on its way.
  std::vector<std::uint8_t> landed_;  // By chunk, under the client's lock.
};

}  // namespace

std::unique_ptr<Strategy> make_downpour(const Group& group, const ModelDescription& model,
                                        const TrainingOptions& options) {
  return std::make_unique<Downpour>(group, model, options);
}

}  // namespace covey
