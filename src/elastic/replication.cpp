#include "elastic/replication.h"

#include <cmath>

#include "base/fault_point.h"
#include "kernels/reduce.h"

namespace covey {
namespace {

class Replicated final : public Owners {
 public:
  Replicated(std::unique_ptr<Owners> summers, Worker& worker, LocalGradients& gradients, Replication& replication)
      : summers_(std::move(summers)), worker_(worker), gradients_(gradients), replication_(replication) {
    replication.threads = worker.threads;
    replication.worker = &worker;
  }

  void send(std::size_t parameter) override { summers_->send(parameter); }
  void describe(Report& own, std::span<const std::uint8_t> forms, std::span<const Rule> rules) override {
    summers_->describe(own, forms, rules);
  }
  void hear(std::span<const Report> reports, std::span<const std::span<const std::uint8_t>> forms) override {
    summers_->hear(reports, forms);
  }
  void publish_gradients(const Contributions& from) override { summers_->publish_gradients(from); }

  void commit(const Contributions& from) override {
    if (is_staged()) return summers_->commit(from);
    summers_->publish_gradients(from);
    gradients_.become_reduced(from);
  }

  double gradient_norm(const Contributions& from, std::span<const Rule> rules) override {
    if (is_staged()) return summers_->gradient_norm(from, rules);
    std::array sum = {0.0};
    for (std::size_t parameter = 0; parameter < rules.size() && worker_.group.rank() == 0; ++parameter) {
      const Tensor& tensor = worker_.arena.parameter(parameter);
      if (is_updated(from, rules, parameter))
        sum[0] += kernels::sum_of_squares(tensor.dtype, worker_.arena.gradient(parameter), tensor.count());
    }
    worker_.group.broadcast(sum);  // Another processor might round it differently.
    return std::sqrt(sum[0]);
  }

  void update(const Contributions& from, std::span<const Rule> rules, double scale) override {
    fault_point(FaultPoint::step_summed);
    if (is_staged()) return update_stages(from, rules, scale);
    replication_.before_vote();
    replication_.rules.resize(rules.size());
    for (std::size_t parameter = 0; parameter < rules.size(); ++parameter)
      replication_.rules[parameter] = is_updated(from, rules, parameter) ? rules[parameter] : Rule();
    replication_.scale = scale;
    replication_.has_voted = true;
    fault_point(FaultPoint::step_voting);
    worker_.fence();
    fault_point(FaultPoint::step_agreed);
    const double began = thread_seconds();
    replication_.apply();
    update_seconds_ = thread_seconds() - began;
    fault_point(FaultPoint::step_applied);
  }

  void end_step() override { summers_->end_step(); }
  void reset() override { summers_->reset(); }
  OptimizerState& state() override { return replication_.point.is_whole() ? replication_.state : summers_->state(); }
  [[nodiscard]] double update_seconds() const override { return update_seconds_; }

 private:
  [[nodiscard]] bool is_staged() const { return worker_.now().plan.is_staged(); }

  void update_stages(const Contributions& from, std::span<const Rule> rules, double scale) {
    // A worker that joins ends the generation, which need not cost any step.
    std::array<std::uint8_t, 1> is_ending = {replication_.change_is_due()};
    worker_.group.broadcast(is_ending);
    if (is_ending[0] != 0) {
      replication_.point.complete(worker_, rules, replication_.steps);
      replication_.before_vote();
    }
    fault_point(FaultPoint::step_voting);
    replication_.point.around_update(worker_, rules, replication_.steps, [&] { summers_->update(from, rules, scale); });
    fault_point(FaultPoint::step_applied);
  }

  std::unique_ptr<Owners> summers_;
  Worker& worker_;
  LocalGradients& gradients_;
  Replication& replication_;
  double update_seconds_ = 0;
};

}  // namespace

void Replication::apply() {
  has_voted = false;
  for (std::size_t parameter = 0; parameter < rules.size(); ++parameter) {
    if (rules[parameter].kind != Rule::Kind::none) state.update(parameter, rules[parameter], scale, threads);
  }
}

std::unique_ptr<Owners> replicate(std::unique_ptr<Owners> summers, Worker& worker, LocalGradients& gradients,
                                  Replication& replication) {
  return std::make_unique<Replicated>(std::move(summers), worker, gradients, replication);
}

}  // namespace covey
