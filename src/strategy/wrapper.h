#pragma once

#include "strategy/strategy.h"

namespace covey {

/// A strategy that passes every call on to another. Subclasses override the calls to which they add something.
class Wrapper : public Strategy {
 public:
  Parts parts() override { return inner().parts(); }
  [[nodiscard]] Status status() const override { return inner().status(); }

  void set_samples(double samples) override { inner().set_samples(samples); }
  std::vector<PassReport> weigh_pass(const PassReport& own) override { return inner().weigh_pass(own); }
  void set_batch(double rows, double total, Sampler* sampler) override { inner().set_batch(rows, total, sampler); }
  void set_rules(std::vector<Rule> rules) override { inner().set_rules(std::move(rules)); }
  void move_buffers(std::span<const std::span<std::byte>> places) override { inner().move_buffers(places); }

  void reduce_gradients() override { inner().reduce_gradients(); }
  StepResult step() override { return inner().step(); }
  std::optional<StepResult> stand_in() override { return inner().stand_in(); }
  void retire() override { inner().retire(); }

  OptimizerState& optimizer_state() override { return inner().optimizer_state(); }
  void save(const std::filesystem::path& folder, TrainingState state) override {
    inner().save(folder, std::move(state));
  }
  std::string load(const std::filesystem::path& folder, TrainingState state) override {
    return inner().load(folder, std::move(state));
  }

 protected:
  /// Subclasses own the inner strategy, so that they control the order of destruction.
  [[nodiscard]] virtual Strategy& inner() const = 0;
};

}  // namespace covey
