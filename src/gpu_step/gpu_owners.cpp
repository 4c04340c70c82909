#include <cmath>
#include <numeric>

#include "base/bytes.h"
#include "gpu_step/gpu_exchange.h"
#include "gpu_step/gpu_state.h"
#include "gpu_step/on_gpu.h"

namespace covey {
namespace {

using gpu::Gpu;
using gpu::Kernel;
using Part = GpuExchange::Part;

// The workers own the pieces of a resident model. Each sums and updates all of its own in one launch, on the side lane.
class GpuOwners final : public Owners {
 public:
  GpuOwners(Worker& worker, Compression compression)
      : worker_(worker),
        twin_(*worker.gpu),
        exchange_(worker, compression),
        state_(worker.communicator, mix(mix(worker.communicator->context(), worker.number), ~0ULL), worker.arena,
               exchange_.pieces(), twin_.shared_gpu(), twin_.frozen_at_start()),
        tally_(twin_.gpu()),
        squares_(worker.group.size()) {
    worker.fence();  // From here on, any rank may read the others' state.
  }

  void send(std::size_t parameter) override { exchange_.send(parameter); }

  // This is a step's only wait for the GPU: all must know whether a gradient is not finite before any weight changes.
  void describe(Report& own, std::span<const std::uint8_t> forms, std::span<const Rule> rules) override {
    exchange_.describe(own);
    for (const Part& part : exchange_.parts()) {
      if (forms[part.parameter] == kInArena) jobs_.add(exchange_.job_on(part), {exchange_.term_of(rank(), part, 1)});
    }
    is_provisional_ = skip_flag_ && own.intent == Intent::step &&
                      std::ranges::any_of(rules, [](const Rule& rule) { return rule.kind != Rule::Kind::none; });
    counted_.clear();
    tally_.start(Gpu::caller, Kernel::count_not_finite, jobs_, skip_flag());
    if (!is_provisional_) own.not_finite = tally_.wait_for_total().whole > 0;
  }

  void run_ahead() override { skip_flag_ = twin_.gpu().allocate(sizeof(std::uint32_t)); }

  bool take_skip() override {
    if (!std::exchange(is_provisional_, false) || tally_.wait_for_total().whole == 0) return false;
    for (const std::size_t parameter : counted_) state_.set_updates(parameter, state_.updates(parameter) - 1);
    const std::uint32_t lifted = 0;
    twin_.gpu().copy_now(skip_flag_.get(), &lifted, sizeof lifted, twin_.gpu().mark(Gpu::side));
    return true;
  }

  void hear(std::span<const Report> reports, std::span<const std::span<const std::uint8_t>> forms) override {
    exchange_.hear(reports, forms);
  }

  void publish_gradients(const Contributions& from) override {
    const auto is_used = [&](std::size_t parameter) { return from.is_used(parameter); };
    for_each_owned(from, is_used, [&](const Part& part, gpu::KernelJob job) {
      job.target = twin_.at(Arena::gradients, part.parameter, part.piece.offset);
      jobs_.add(job, terms_);
    });
    twin_.gpu().launch(Gpu::side, Kernel::combine, jobs_);
    exchange_.publish(Arena::gradients, is_used);
  }

  double gradient_norm(const Contributions& from, std::span<const Rule> rules) override {
    for_each_owned(
        from, [&](std::size_t parameter) { return is_updated(from, rules, parameter); },
        [&](const Part&, const gpu::KernelJob& job) { jobs_.add(job, terms_); });
    std::array own = {tally_.total(Gpu::side, Kernel::squares, jobs_).real};
    worker_.fence(own, squares_);
    return std::sqrt(std::accumulate(squares_.begin(), squares_.end(), 0.0));
  }

  void update(const Contributions& from, std::span<const Rule> rules, double scale) override {
    const auto changes = [&](std::size_t parameter) { return is_updated(from, rules, parameter); };
    for (std::size_t parameter = 0; parameter < rules.size(); ++parameter) {
      if (changes(parameter)) state_.count_update(counted_.emplace_back(parameter));
    }
    for_each_owned(from, changes, [&](const Part& part, gpu::KernelJob job) {
      const Rule& rule = rules[part.parameter];
      job.target = twin_.at(Arena::weights, part.parameter, part.piece.offset);
      job.changes = exchange_.changes_of(part);
      job.scale = scale;
      const auto names = state_names(rule);
      for (std::size_t slot = 0; slot < kStateSlots; ++slot) {
        if (!names[slot].empty()) job.state[slot] = state_.of(part.parameter, part.piece, slot);
      }
      jobs_.add_update(job, terms_, rule, state_.updates(part.parameter));
    });
    twin_.gpu().launch(Gpu::side, Kernel::update, jobs_, nullptr, skip_flag());
    state_.note_update();
    exchange_.publish(Arena::weights, changes);
  }

  void reset() override { exchange_.forget_residuals(); }
  OptimizerState& state() override { return state_; }

 private:
  [[nodiscard]] int rank() const { return worker_.group.rank(); }
  [[nodiscard]] std::uint32_t* skip_flag() const {
    return is_provisional_ ? reinterpret_cast<std::uint32_t*>(skip_flag_.get()) : nullptr;
  }

  // `body` finds the part's terms in `terms_`.
  template <class Body>
  void for_each_owned(const Contributions& from, const GpuArena::Chosen& is_due, Body body) {
    exchange_.deliver(from);
    for (const Part& part : exchange_.parts()) {
      if (part.piece.owner != rank() || !is_due(part.parameter)) continue;
      terms_.clear();
      if (from.reduced) terms_.push_back(exchange_.term_of(rank(), part, 1));
      for (int other = 0; !from.reduced && other < worker_.group.size(); ++other) {
        if (from.has_in_arena(other, part.parameter))
          terms_.push_back(exchange_.term_of(other, part, from.weights[other]));
      }
      gpu::KernelJob job = exchange_.job_on(part);
      job.op = from.op();
      body(part, job);
    }
  }

  Worker& worker_;
  GpuArena& twin_;
  GpuExchange exchange_;
  GpuState state_;
  gpu::Tally tally_;
  gpu::KernelJobs jobs_;
  std::vector<gpu::Term> terms_;
  std::vector<double> squares_;
  std::shared_ptr<std::byte> skip_flag_;
  bool is_provisional_ = false;
  std::vector<std::size_t> counted_;  // The parameters of the last update.
};

}  // namespace

std::unique_ptr<Owners> make_gpu_owners(Worker& worker, Compression compression) {
  return std::make_unique<GpuOwners>(worker, compression);
}

}  // namespace covey
