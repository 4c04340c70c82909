#include "async/asynchronous.h"

namespace covey {
namespace {

using server::Signal;
using server::Waiting;

// `parameter-server` with staleness or backup workers. A step pushes the gradient and returns with the new weights.
class ParameterServer final : public Asynchronous {
 public:
  ParameterServer(const Group& group, const ModelDescription& model, const Configuration& options)
      : Asynchronous(group, model, options, {.pushes_gradients = true, .mirrors_in_arena = true}),
        waiting_{.kind = options.backup_workers > 0 ? Waiting::Kind::rounds : Waiting::Kind::paced,
                 .staleness = options.staleness == kUnbounded ? 0 : options.staleness.value_or(0),
                 .backups = options.backup_workers.value_or(0)} {
    connect({.waiting = waiting_}, model);
  }

  OptimizerState& optimizer_state() override { return *server_state_; }

 private:
  [[nodiscard]] std::vector<Rule> local_rules() const override { return std::vector<Rule>(rules_.size()); }
  [[nodiscard]] std::vector<Rule> server_rules() const override { return rules_; }
  [[nodiscard]] bool has_outer_state() const override { return false; }

  void exchange(StepResult& result) override {
    remote_->set_rules(rules_);
    const double scale = result.applied ? clip(result) : 0;
    waiting_.kind == Waiting::Kind::rounds ? take_part_in_round(result, scale) : push_alone(result, scale);
    for (std::size_t chunk = 0; chunk < chunks().size(); ++chunk)
      changed_[chunk] = is_exchanged(chunks()[chunk].tensor);
  }

  void push_alone(const StepResult& result, double scale) {
    if (waiting_.staleness > 0) remote_->ask(Signal::arrive);
    push_and_fetch(scale, 1, result.applied);
    if (waiting_.staleness > 0) remote_->tell(Signal::done, 1);
  }

  void take_part_in_round(StepResult& result, double scale) {
    const server::Verdict verdict = remote_->ask(Signal::arrive, round_);
    round_ = verdict.round;
    if (verdict.members.empty()) {
      result.late = std::exchange(result.applied, false);
      return conclude();
    }
    remote_->set_members(verdict.members);
    push_and_fetch(result.applied ? result.samples : 0, scale, result.applied);
    remote_->tell(Signal::done, round_++);
  }

  void push_and_fetch(double weight, double scale, bool counts) {
    for (std::size_t index = 0; index < chunks().size(); ++index) {
      const server::Chunk& chunk = chunks()[index];
      if (!is_trained(chunk.tensor)) continue;
      if (is_dormant(chunk.tensor)) {
        if (waiting_.kind == Waiting::Kind::rounds) push_nothing(index, weight);
        continue;
      }
      const bool exists = counts && gradients_.exists(chunk.tensor);
      const auto fill = [&chunk, exists, scale, gradient = arena_.data(Arena::gradients) + chunk.offset] {
        if (!exists) return server::Message{};
        return scale == 1 ? chunk.pack_gradient(gradient)
                          : chunk.pack_gradient(std::array{kernels::Term{gradient, scale}});
      };
      remote_->push(index, weight, fill, *mirror_);
    }
    remote_->wait_for_pushes();
  }

  Waiting waiting_;
};

}  // namespace

std::unique_ptr<Resumable> make_parameter_server(const Group& group, const ModelDescription& model,
                                                 const Configuration& options) {
  return std::make_unique<ParameterServer>(group, model, options);
}

}  // namespace covey
