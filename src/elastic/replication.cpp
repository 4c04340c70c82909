#include "elastic/replication.h"

#include <cmath>

#include "base/fault_point.h"
#include "kernels/reduce.h"

namespace covey {
namespace {

class Replicated final : public Owners {
 public:
  Replicated(std::unique_ptr<Owners> summers, Worker& worker, LocalGradients& gradients, Replication& replication)
      : summers_(std::move(summers)),
        worker_(worker),
        gradients_(gradients),
        replication_(replication),
        used_(worker.arena.size()) {}

  void describe(Report& own, std::span<const std::uint8_t> forms, std::span<const Rule> rules) override {
    summers_->describe(own, forms, rules);
  }

  void publish_gradients(const Contributions& from) override { summers_->publish_gradients(from); }

  double gradient_norm(const Contributions& from, std::span<const Rule> rules) override {
    gather(from);
    std::array sum = {0.0};
    for (std::size_t parameter = 0; parameter < used_.size() && worker_.group.rank() == 0; ++parameter) {
      const Tensor& tensor = worker_.arena.parameter(parameter);
      if (is_updated(from, rules, parameter))
        sum[0] += kernels::sum_of_squares(tensor.dtype, worker_.arena.gradient(parameter), tensor.count());
    }
    worker_.group.broadcast(sum);  // Another processor might round it otherwise.
    return std::sqrt(sum[0]);
  }

  void update(const Contributions& from, std::span<const Rule> rules, double scale) override {
    gather(from);
    fault_point(FaultPoint::step_summed);
    replication_.before_vote();
    replication_.rules.resize(rules.size());
    for (std::size_t parameter = 0; parameter < rules.size(); ++parameter)
      replication_.rules[parameter] = is_updated(from, rules, parameter) ? rules[parameter] : Rule();
    replication_.scale = scale;
    replication_.has_voted = true;
    fault_point(FaultPoint::step_voting);
    worker_.fence();
    fault_point(FaultPoint::step_agreed);
    replication_.apply();
    fault_point(FaultPoint::step_applied);
  }

  void end_step() override {
    gathered_ = false;
    summers_->end_step();
  }

  OptimizerState& state() override { return replication_.state; }

 private:
  void gather(const Contributions& from) {
    if (from.reduced || std::exchange(gathered_, true)) return;
    for (std::size_t parameter = 0; parameter < used_.size(); ++parameter)
      used_[parameter] = Owner::is_used(from, parameter);
    if (worker_.now().compressed) worker_.fence();  // Owners are about to overwrite what the errors are taken from.
    summers_->publish_gradients(from);
    gradients_.become_reduced(used_);
  }

  std::unique_ptr<Owners> summers_;
  Worker& worker_;
  LocalGradients& gradients_;
  Replication& replication_;
  std::vector<std::uint8_t> used_;
  bool gathered_ = false;
};

}  // namespace

void Replication::apply() {
  has_voted = false;
  for (std::size_t parameter = 0; parameter < rules.size(); ++parameter) {
    if (rules[parameter].kind != Rule::Kind::none) state.update(parameter, rules[parameter], scale);
  }
}

std::unique_ptr<Owners> replicate(std::unique_ptr<Owners> summers, Worker& worker, LocalGradients& gradients,
                                  Replication& replication) {
  return std::make_unique<Replicated>(std::move(summers), worker, gradients, replication);
}

}  // namespace covey
