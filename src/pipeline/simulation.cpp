#include "pipeline/simulation.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "base/text.h"

namespace covey::pipeline {
namespace {

constexpr double kSecondsPerMessage = 300e-6;
// A step has this many calls that wait for all workers.
constexpr double kRoundsInAStep = 6;
// A layer's input and the gradient of its output are together about as large as all that its forward pass keeps.
constexpr double kFactorsOverActivations = 1;

// A run of units on one stage. The figures are for one micro-batch.
struct Segment {
  int stage = 0;
  double forward = 0;
  double backward = 0;
  double weight_gradients = 0;
  double input_bytes = 0;
  double activation_bytes = 0;
  double factor_bytes = 0;
};

double trained_share(const Unit& unit) { return unit.weight_bytes > 0 ? unit.trained_bytes / unit.weight_bytes : 0; }

std::vector<Segment> segments_of(const Workload& workload, std::span<const int> of_unit, double rows) {
  std::vector<Segment> segments;
  for (std::size_t index = 0; index < workload.units.size(); ++index) {
    const Unit& unit = workload.units[index];
    if (segments.empty() || segments.back().stage != of_unit[index])
      segments.push_back({.stage = of_unit[index], .input_bytes = unit.input_bytes * rows});
    Segment& segment = segments.back();
    const double seconds = unit.seconds * (rows + workload.overhead_rows);
    segment.forward += seconds;
    segment.backward += seconds * (unit.is_recomputed ? 2 : 1);
    segment.weight_gradients += unit.seconds * rows * trained_share(unit);
    segment.activation_bytes += unit.activation_bytes * rows;
    segment.factor_bytes += kFactorsOverActivations * std::max(unit.activation_bytes, 1.0) * rows * trained_share(unit);
  }
  return segments;
}

double rows_of_micro_batch(const Workload& workload, const Stages& stages) {
  return workload.rows / static_cast<double>(stages.pipelines.size()) / stages.micro_batches;
}

// Returns, for each stage, a machine that is as bad as the worst of its replicas in every respect.
std::vector<plan::Machine> machines_of(const Workload& workload, const Stages& stages) {
  std::vector<plan::Machine> worst;
  for (const int rank : stages.pipelines[0]) worst.push_back(workload.machines[rank]);
  for (const std::vector<int>& ranks : stages.pipelines) {
    for (std::size_t stage = 0; stage < worst.size(); ++stage) {
      for (const auto field : {&plan::Machine::speed, &plan::Machine::memory, &plan::Machine::link_rate})
        worst[stage].*field = std::min(worst[stage].*field, workload.machines[ranks[stage]].*field);
    }
  }
  return worst;
}

// Returns each stage's bytes of weights, gradients and optimizer state.
std::vector<double> lasting_bytes(const Workload& workload, const Stages& stages) {
  std::vector<double> bytes(stages.pipelines[0].size());
  const auto gradients = static_cast<double>(stages.pipelines.size());
  for (std::size_t index = 0; index < workload.units.size(); ++index) {
    const Unit& unit = workload.units[index];
    const double slot = std::max(unit.trained_bytes, unit.trained_weights * sizeof(float));
    bytes[stages.of_unit[index]] += gradients * unit.trained_bytes + workload.state_slots * slot;
    for (int stage = 0; stage < std::ssize(bytes); ++stage)
      bytes[stage] += workload.keeps_all_weights || stage == stages.of_unit[index] ? unit.weight_bytes : 0;
  }
  return bytes;
}

class Simulation {
 public:
  Simulation(const Workload& workload, const Stages& stages)
      : workload_(workload),
        stages_(stages),
        machines_(machines_of(workload, stages)),
        segments_(segments_of(workload, stages.of_unit, rows_of_micro_batch(workload, stages))),
        states_(machines_.size()) {}

  Prediction run() && {
    deal_micro_batches();
    while (advance()) {
    }
    if (ended_ != stages_.micro_batches) fail("a pipeline's schedule has deadlocked");
    result_.memory = lasting_bytes(workload_, stages_);
    for (int stage = 0; stage < std::ssize(states_); ++stage) finish(stage);
    const bool is_alone = workload_.machines.size() == 1;
    const double delay = std::ranges::max(workload_.machines, {}, &plan::Machine::delay).delay;
    result_.seconds += is_alone ? 0 : kRoundsInAStep * (delay + kSecondsPerMessage);
    result_.bytes *= static_cast<double>(stages_.pipelines.size());
    return std::move(result_);
  }

 private:
  struct Pending {
    Task task;
    std::size_t segment;
    double at;
  };
  struct State {
    std::vector<Pending> pending;
    Backlog backlog;
    double deferred_seconds = 0;
    double free_at = 0;
    double sends_until = 0;
    double receives_until = 0;
    double work = 0;
    double activation_bytes = 0;
    double peak_bytes = 0;
  };

  // The driver's own rows are there at once, and those of the other workers arrive over its link.
  void deal_micro_batches() {
    const std::size_t workers = workload_.machines.size() / stages_.pipelines.size();
    const double rows = rows_of_micro_batch(workload_, stages_);
    const double own_rows = rows * stages_.micro_batches / static_cast<double>(stages_.gathers_rows ? 1 : workers);
    const double rate = machines_[0].link_rate;
    for (int micro_batch = 0; micro_batch < stages_.micro_batches; ++micro_batch) {
      const double bytes = rate > 0 ? std::max(0.0, rows * (micro_batch + 1) - own_rows) * workload_.row_bytes : 0;
      states_[0].pending.push_back({{Task::Kind::start, micro_batch}, 0, bytes > 0 ? bytes / rate : 0});
      result_.bytes = bytes * plan::kWireOverhead;
    }
  }

  [[nodiscard]] double next_start(const State& state) const {
    double earliest = HUGE_VAL;
    for (const Pending& pending : state.pending) {
      if (pending.task.kind != Task::Kind::start || state.backlog.in_flight < stages_.limits.in_flight)
        earliest = std::min(earliest, pending.at);
    }
    return std::max(earliest, state.free_at);
  }

  // Runs the next task of the stage that can start one first. Returns false if none can.
  bool advance() {
    const auto first = std::ranges::min_element(states_, {}, [&](const State& state) { return next_start(state); });
    const int stage = static_cast<int>(first - states_.begin());
    State& state = *first;
    const double now = next_start(state);
    if (now == HUGE_VAL) return false;
    compute_weight_gradients(stage, (now - state.free_at) * machines_[stage].speed);
    state.free_at = now;
    const auto later = std::ranges::partition(state.pending, [&](const Pending& one) { return one.at <= now; });
    ready_.clear();
    std::transform(state.pending.begin(), later.begin(), std::back_inserter(ready_), std::mem_fn(&Pending::task));
    const int choice = next_task(ready_, state.backlog, stages_.limits);
    if (choice == kWait) return false;
    if (choice == kWeightGradient) return compute_weight_gradients(stage, HUGE_VAL), true;
    const Pending chosen = state.pending[choice];
    state.pending.erase(state.pending.begin() + choice);
    state.backlog.in_flight += chosen.task.kind == Task::Kind::start ? 1 : 0;
    chosen.task.kind <= Task::Kind::forward ? forward(chosen) : backward(chosen);
    return true;
  }

  void compute(int stage, double seconds) {
    states_[stage].work += seconds;
    states_[stage].free_at += seconds / machines_[stage].speed;
  }

  void compute_weight_gradients(int stage, double most_seconds) {
    State& state = states_[stage];
    const double seconds = std::min(state.deferred_seconds, most_seconds);
    state.backlog.deferred_bytes *= seconds < state.deferred_seconds ? 1 - seconds / state.deferred_seconds : 0;
    state.deferred_seconds -= seconds;
    compute(stage, seconds);
  }

  void forward(const Pending& chosen) {
    const Segment& segment = segments_[chosen.segment];
    State& state = states_[segment.stage];
    compute(segment.stage, segment.forward);
    state.activation_bytes += segment.activation_bytes;
    state.peak_bytes = std::max(state.peak_bytes, state.activation_bytes + state.backlog.deferred_bytes);
    if (chosen.segment + 1 == segments_.size()) return backward(chosen);
    send({Task::Kind::forward, chosen.task.micro_batch}, chosen.segment, chosen.segment + 1);
  }

  void backward(const Pending& chosen) {
    const Segment& segment = segments_[chosen.segment];
    State& state = states_[segment.stage];
    compute(segment.stage, segment.backward);
    state.activation_bytes -= segment.activation_bytes;
    state.deferred_seconds += segment.weight_gradients;
    state.backlog.deferred_bytes += segment.factor_bytes;
    if (chosen.segment == 0) {
      --state.backlog.in_flight;
      ++ended_;
      return;
    }
    const Task::Kind kind = chosen.segment == 1 ? Task::Kind::last_backward : Task::Kind::backward;
    send({kind, chosen.task.micro_batch}, chosen.segment, chosen.segment - 1);
  }

  void send(const Task& task, std::size_t from, std::size_t to) {
    const double bytes = segments_[std::max(from, to)].input_bytes;
    const plan::Machine& source = machines_[segments_[from].stage];
    const plan::Machine& target = machines_[segments_[to].stage];
    State& sender = states_[segments_[from].stage];
    State& receiver = states_[segments_[to].stage];
    compute(segments_[from].stage, kSecondsPerMessage + bytes * plan::kSecondsPerByte);
    double arrival = sender.free_at;
    if (source.host != target.host) {
      arrival = std::max({arrival, sender.sends_until, receiver.receives_until}) +
                bytes * plan::kWireOverhead / std::min(source.link_rate, target.link_rate);
      sender.sends_until = receiver.receives_until = arrival;
      arrival += std::max(source.delay, target.delay);
      result_.bytes += bytes * plan::kWireOverhead;
    }
    receiver.pending.push_back({task, to, arrival});
  }

  void finish(int stage) {
    compute_weight_gradients(stage, HUGE_VAL);
    const State& state = states_[stage];
    const plan::Machine& machine = machines_[stage];
    double seconds = state.free_at;
    for (std::size_t index = 0; index < workload_.units.size(); ++index) {
      if (stages_.of_unit[index] != stage) continue;
      const Unit& unit = workload_.units[index];
      const double to_replicas = unit.trained_bytes * static_cast<double>(stages_.pipelines.size() - 1);
      seconds += unit.trained_weights / plan::kUnmeasuredUpdateRate / machine.speed +
                 to_replicas / (machine.link_rate > 0 ? machine.link_rate : plan::kSharedMemoryRate);
      result_.bytes += machine.link_rate > 0 ? to_replicas * plan::kWireOverhead : 0;
    }
    result_.seconds = std::max(result_.seconds, seconds);
    result_.work.push_back(state.work);
    result_.memory[stage] += state.peak_bytes;
    result_.overflow = std::max(result_.overflow, result_.memory[stage] / machine.memory - 1);
  }

  const Workload& workload_;
  const Stages& stages_;
  std::vector<plan::Machine> machines_;
  std::vector<Segment> segments_;
  std::vector<State> states_;
  std::vector<Task> ready_;
  int ended_ = 0;
  Prediction result_;
};

}  // namespace

Limits limits_for(const Workload& workload, const Stages& stages) {
  const std::vector<plan::Machine> machines = machines_of(workload, stages);
  const std::vector<double> lasting = lasting_bytes(workload, stages);
  std::vector<double> activations(machines.size());
  for (const Segment& segment : segments_of(workload, stages.of_unit, rows_of_micro_batch(workload, stages)))
    activations[segment.stage] += segment.activation_bytes;
  double fitting = HUGE_VAL;
  for (std::size_t stage = 0; stage < machines.size(); ++stage)
    fitting = std::min(fitting, (machines[stage].memory - lasting[stage]) / std::max(1.0, activations[stage]));
  // Unequal shares can make more micro-batches than were planned, and all may be in flight if they fit.
  Limits limits{.in_flight = static_cast<int>(std::clamp(fitting, 1.0, 2.0 * stages.micro_batches)),
                .deferred_bytes = HUGE_VAL};
  for (std::size_t stage = 0; stage < machines.size(); ++stage) {
    const double spare = machines[stage].memory - lasting[stage] - limits.in_flight * activations[stage];
    limits.deferred_bytes = std::min(limits.deferred_bytes, std::max(0.0, spare));
  }
  return limits;
}

Prediction simulate(const Workload& workload, const Stages& stages) { return Simulation(workload, stages).run(); }

double seconds_of_passes(const Workload& workload, double rows) {
  const Segment all = segments_of(workload, std::vector<int>(workload.units.size()), rows).at(0);
  return all.forward + all.backward + all.weight_gradients;
}

}  // namespace covey::pipeline
