#include <cmath>

#include "async/asynchronous.h"
#include "async/deltas.h"

namespace covey {
namespace {

using server::Signal;

// A group adds up its gradients and pushes their sum every `n_push` steps, and asks for the weights every `n_fetch`.
// Both travel during its next steps, and it waits only if the last ones are still on their way when the next are due.
//
// The weights that it fetches are two steps old by then, and all groups would correct the same errors again. So it
// looks ahead: it keeps, on top of them, its own guess at what the servers have done since its last push.
class Downpour final : public Asynchronous {
 public:
  Downpour(const Group& group, const ModelDescription& model, const Configuration& options)
      : Asynchronous(group, model, options, {.pushes_gradients = true}),
        n_fetch_(options.n_fetch.value_or(1)),
        n_push_(options.n_push.value_or(1)),
        warm_start_(options.warm_start.value_or(0)),
        peak_rates_(arena_.size()) {
    connect({.waiting = {.warm_start = warm_start_}}, model);
    for (Sums& sums : sums_)
      sums = {net::Memory::make_private(arena_.bytes(), arena_.is_sparse()), std::vector<bool>(arena_.size())};
    landed_.resize(chunks().size());
    deltas_ = std::make_unique<Deltas>(arena_.data(Arena::weights), *mirror_, chunks(), arena_.is_sparse());
    if (std::ranges::any_of(chunks().all, is_half, &server::Chunk::dtype)) spread_ = 2;
    squares_ = net::Memory::make_private(spread_ * arena_.bytes(), arena_.is_sparse());
  }
  ~Downpour() override { disconnect(); }

 private:
  struct Sums {
    std::shared_ptr<net::Memory> values;
    std::vector<bool> exists;
  };

  [[nodiscard]] std::vector<Rule> local_rules() const override { return std::vector<Rule>(rules_.size()); }
  [[nodiscard]] std::vector<Rule> server_rules() const override { return adagrad_rules(steps()); }

  // Adagrad's steps shrink as 1 / sqrt(updates), from a first one of the full rate. By default its rate rises as fast,
  // for a while, so that they warm up to the size that the caller's optimizer would give them. That one's schedule
  // holds throughout.
  [[nodiscard]] std::vector<Rule> adagrad_rules(std::int64_t steps) const {
    constexpr double kWarmUpUpdates = 1200;
    constexpr double kRisingUpdates = 10'000;
    constexpr double kSgdStep = 1e-3;
    const double updates = static_cast<double>(steps * groups_.groups()) / static_cast<double>(n_push_);
    const double rise = std::sqrt(std::min(updates, kRisingUpdates) * std::min(1.0, updates / kWarmUpUpdates));
    std::vector<Rule> rules = rules_;
    for (std::size_t index = 0; index < rules.size(); ++index) {
      const Rule own = rules[index];
      if (own.kind == Rule::Kind::none || (own.kind == Rule::Kind::adagrad && !options_.server_lr)) continue;
      const double peak = std::max(own.lr, peak_rates_[index]);
      const double rate = options_.server_lr.value_or(rise * (own.kind == Rule::Kind::sgd ? kSgdStep : peak));
      rules[index] = Adagrad{.lr = own.lr == 0 ? 0 : rate * own.lr / peak,
                             .weight_decay = own.kind == Rule::Kind::adamw ? 0 : own.weight_decay};
      rules[index].maximize = own.maximize;
    }
    return rules;
  }

  std::vector<Tensor> outer_settings() override {
    return {{"/servers/peak_rates",
             DType::float64,
             {std::ssize(peak_rates_)},
             {},
             reinterpret_cast<std::byte*>(peak_rates_.data())}};
  }

  void exchange(StepResult& result) override {
    for (std::size_t index = 0; index < rules_.size(); ++index)
      peak_rates_[index] = std::max(peak_rates_[index], rules_[index].lr);
    if (warm_start_ > 0 && steps() == 1 && remote_->seat() > 0) {
      remote_->ask(Signal::arrive);
      result.late = std::exchange(result.applied, false);
      return conclude();
    }
    for (std::size_t chunk = 0; taken_ == 0 && chunk < chunks().size(); ++chunk) {
      if (!chunk_is_dormant(chunk)) deltas_->snapshot(chunk);
    }
    ++taken_;
    if (result.applied) {
      const double scale = clip(result);
      add_gradients(scale);
      look_ahead(scale);
    }
    const bool fetches = taken_ % n_fetch_ == 0;
    const bool pushes = taken_ % n_push_ == 0;
    if (pushes) remote_->wait_for_pushes();
    if (fetches) remote_->wait_for_pulls();
    for_trained_chunks([&](std::size_t chunk) {
      const auto lock = remote_->client().lock();
      if (std::exchange(landed_[chunk], 0) != 0) {
        deltas_->merge(chunk);
        if (!pushes) deltas_->rebase(chunk);
      }
      if (pushes) deltas_->snapshot(chunk);
      if (fetches && !pushes) remote_->fetch(chunk, *mirror_, [this, chunk] { landed_[chunk] = 1; });
      changed_[chunk] = 1;
    });
    if (pushes) push(fetches);
    if (steps() == warm_start_ && remote_->seat() == 0) remote_->tell(Signal::done, warm_start_);
  }

  // Updates the weights as if up to three other groups had the same gradient. This group's squares stand for its part
  // of the servers' sum of squares.
  void look_ahead(double scale) {
    const double groups = groups_.groups();
    std::vector<Rule> rules = adagrad_rules(++guesses_);
    for (Rule& rule : rules) rule.lr *= std::min(groups, 4.0) / std::sqrt(groups);
    for_trained_chunks([&](std::size_t index) {
      const server::Chunk& chunk = chunks()[index];
      if (!gradients_.exists(chunk.tensor)) return;
      const std::array term = {kernels::Term{arena_.data(Arena::gradients) + chunk.offset, scale}};
      kernels::update(
          rules[chunk.tensor], {chunk.dtype, chunk.count(), Op::sum, term},
          {.own = weights_of(index), .state = {squares_->data() + spread_ * chunk.offset}, .step = guesses_});
    });
  }

  void rouse(std::size_t parameter) override {
    Asynchronous::rouse(parameter);
    for (std::size_t chunk = chunks().first_of[parameter]; chunk < chunks().first_of[parameter + 1]; ++chunk)
      deltas_->snapshot(chunk);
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
      if (is_exchanged(chunks()[chunk].tensor)) body(chunk);
    }
  }

  void add_gradients(double scale) {
    Sums& sums = sums_[0];
    for (std::size_t index = 0; index < arena_.size(); ++index) {
      if (!is_trained(index) || !gradients_.exists(index)) continue;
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
  std::int64_t guesses_ = 0;
  std::unique_ptr<Deltas> deltas_;
  std::shared_ptr<net::Memory> squares_;
  std::size_t spread_ = 1;  // Half-precision weights have squares twice their size.
  std::vector<double> peak_rates_;
  std::array<Sums, 2> sums_;          // One is being filled while the other is sent.
  std::vector<std::uint8_t> landed_;  // Each chunk has a flag, and the client's lock guards them.
};

}  // namespace

std::unique_ptr<Resumable> make_downpour(const Group& group, const ModelDescription& model,
                                         const Configuration& options) {
  return std::make_unique<Downpour>(group, model, options);
}

}  // namespace covey
