#pragma once

#include "covey/plan.h"
#include "plan/plan.h"
#include "plan/profile.h"

namespace covey::plan {

/// The part of the passes that does not shrink with a worker's rows: three trips through the weights, which together
/// take about as long as an update.
double fixed_seconds(const Model& model, const Profile& profile);

/// Whether a worker needs the memory of a parameter's whole gradient.
bool writes_gradient(const Profile& profile, const Plan& plan, std::size_t parameter);

/// Predicts a step by simulating it on the worker that is worst off, which has one core and one link. Gradients and
/// factors queue up on the link while the passes go on; a split layer stops the pass until its exchange is over. The
/// model covers only plans whose mesh has one axis.
class CostModel {
 public:
  /// `shares` must be those of the plans that it will rate.
  CostModel(const Model& model, const Profile& profile, std::span<const double> shares);

  /// Returns the predicted seconds of a step, times a penalty if a worker would pass its limit of memory, or would
  /// need more than both one process alone and the plainest plan.
  [[nodiscard]] double rating(const Plan& plan) const;
  [[nodiscard]] double seconds(const Plan& plan) const { return seconds(costs(plan)); }
  /// Returns each worker's bytes at their peak.
  [[nodiscard]] std::vector<double> memory(const Plan& plan) const { return memory_of(costs(plan)); }
  /// Returns the bytes of weights, gradients, state and inboxes that the plan gives each worker.
  [[nodiscard]] std::vector<double> lasting_memory(const Plan& plan) const { return lasting_memory_of(costs(plan)); }
  [[nodiscard]] double bytes(const Plan& plan, std::size_t parameter) const { return cost_of(plan, parameter).bytes; }
  [[nodiscard]] PlanSummary summarise(const Plan& plan) const;

 private:
  enum Moment : std::uint8_t { forward, early, backward, after_update, kMoments };

  // Times are seconds on the busiest link, or on the slowest worker.
  struct Cost {
    std::array<double, kMoments> sending{};
    std::array<double, kMoments> exchanges{};  // How many exchanges the pass waits for.
    double hidden = 0;  // Computation that overlaps the forward exchange, and again the backward one.
    double spared = 0;  // Time that the backward pass saves.
    double update = 0;
    double bytes = 0;
    double shared_memory = 0;  // The workers divide this memory by the plan's shares.
    double own_memory = 0;
  };
  // How a quantity that is spread over the workers becomes traffic.
  struct Pattern {
    double busiest = 0;
    double total = 0;
  };
  struct Event {
    double at;
    std::size_t parameter;
    Moment moment;
  };

  [[nodiscard]] Cost cost_of(const Plan& plan, std::size_t parameter) const;
  void add_split(const Plan& plan, std::size_t parameter, Cost& cost) const;
  void send(Cost& cost, Moment moment, const Pattern& pattern, double bytes) const;
  [[nodiscard]] double wait_for_weights(std::span<const Cost> costs, double backward_begins) const;
  [[nodiscard]] double seconds(std::span<const Cost> costs) const;
  [[nodiscard]] std::vector<Cost> costs(const Plan& plan) const;
  [[nodiscard]] std::vector<double> memory_of(std::span<const Cost> costs) const;
  [[nodiscard]] std::vector<double> lasting_memory_of(std::span<const Cost> costs) const;
  void set_budgets();

  const Model& model_;
  const Profile& profile_;
  std::vector<double> shares_;
  std::vector<Event> events_;
  std::vector<int> fed_by_;
  double moving_ = 0;            // While a plan is applied, one parameter's old state lives beside its new one.
  std::vector<double> budgets_;  // The bytes that each worker should stay within, beside its limit.
  double workers_;
  double link_rate_ = 0;
  double delay_ = 0;
  double far_ = 0;      // The fraction of the traffic that leaves its host.
  double passes_ = 0;   // Seconds of the forward and backward passes.
  double slowest_ = 0;  // How much longer a whole task takes on the slowest worker than on the fastest.
  double dealt_ = 0;    // How much longer it takes when it is divided by the plan's shares.
  double by_rows_ = 0;  // How much longer it takes when it is divided as the batch is.
  Pattern to_owners_, to_everyone_, rows_to_everyone_, transposing_;
};

}  // namespace covey::plan
