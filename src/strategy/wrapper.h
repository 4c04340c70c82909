#pragma once

#include "strategy/strategy.h"

namespace covey {

/// A strategy that passes every call on to another. Those that add something override what concerns them.
class Wrapper : public Strategy {
 public:
  [[nodiscard]] const Arena& arena() const override { return inner().arena(); }
  [[nodiscard]] std::shared_ptr<std::byte> memory(Arena::Half half) const override { return inner().memory(half); }
  [[nodiscard]] GpuArena* gpu_arena() const override { return inner().gpu_arena(); }
  [[nodiscard]] bool is_on_gpu() const override { return inner().is_on_gpu(); }
  void use_stream(void* stream) override { inner().use_stream(stream); }
  bool run_ahead() override { return inner().run_ahead(); }
  bool was_skipped() override { return inner().was_skipped(); }
  WholeLayers& whole_layers() override { return inner().whole_layers(); }
  SplitLayers& split_layers() override { return inner().split_layers(); }
  [[nodiscard]] PlanSummary plan(const std::optional<Cluster>& what_if) const override { return inner().plan(what_if); }

  void gradient_ready(std::size_t parameter, bool known_finite) override {
    inner().gradient_ready(parameter, known_finite);
  }
  void gradient_changed(std::size_t parameter) override { inner().gradient_changed(parameter); }
  void gradient_dropped(std::size_t parameter) override { inner().gradient_dropped(parameter); }
  [[nodiscard]] bool has_gradient(std::size_t parameter) const override { return inner().has_gradient(parameter); }
  [[nodiscard]] bool gradient_is_in_arena(std::size_t parameter) const override {
    return inner().gradient_is_in_arena(parameter);
  }
  [[nodiscard]] bool gradient_has_factors(std::size_t parameter) const override {
    return inner().gradient_has_factors(parameter);
  }
  void hold_gradients(bool hold) override { inner().hold_gradients(hold); }

  void set_samples(double samples) override { inner().set_samples(samples); }
  void set_batch(double rows, double total, Sampler* sampler) override { inner().set_batch(rows, total, sampler); }
  [[nodiscard]] double pass_weight() const override { return inner().pass_weight(); }
  void set_loss(double loss) override { inner().set_loss(loss); }
  void set_rules(std::vector<Rule> rules) override { inner().set_rules(std::move(rules)); }
  void move_buffers(std::span<const std::span<std::byte>> places) override { inner().move_buffers(places); }
  void request_stop() override { inner().request_stop(); }
  [[nodiscard]] bool was_asked_to_stop() const override { return inner().was_asked_to_stop(); }

  Habits* habits() override { return inner().habits(); }
  void reduce_gradients() override { inner().reduce_gradients(); }
  [[nodiscard]] bool gradients_are_reduced() const override { return inner().gradients_are_reduced(); }
  StepResult step() override { return inner().step(); }
  StepResult step_split_layers() override { return inner().step_split_layers(); }
  std::optional<StepResult> stand_in() override { return inner().stand_in(); }
  void retire() override { inner().retire(); }
  void wait_for_weights(std::optional<std::size_t> parameter) override { inner().wait_for_weights(parameter); }

  [[nodiscard]] std::int64_t steps() const override { return inner().steps(); }
  [[nodiscard]] double epsilon() const override { return inner().epsilon(); }
  OptimizerState& optimizer_state() override { return inner().optimizer_state(); }
  void save(const std::filesystem::path& folder, TrainingState state) override {
    inner().save(folder, std::move(state));
  }
  std::string load(const std::filesystem::path& folder, TrainingState state) override {
    return inner().load(folder, std::move(state));
  }
  Recovery* recovery() override { return inner().recovery(); }

 protected:
  /// The heir owns it, since only the heir knows which of its members must outlive it.
  [[nodiscard]] virtual Strategy& inner() const = 0;
};

}  // namespace covey
