#include <iostream>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/time.h"
#include "config/settings.h"
#include "trainer/commands.h"
#include "trainer/learner.h"

namespace covey::trainer {
namespace {

nlohmann::ordered_json as_json(const PlanSummary& plan) {
  nlohmann::ordered_json layers = nlohmann::ordered_json::array();
  for (const LayerPlan& layer : plan.layers) {
    layers.push_back({{"layer", layer.layer},
                      {"choice", layer.choice},
                      {"bytes", layer.bytes},
                      {"seconds", layer.seconds},
                      {"memory", layer.memory}});
  }
  return {{"workers", plan.workers},
          {"link_rate", plan.link_rate},
          {"delay", plan.delay},
          {"layers", layers},
          {"bytes", plan.bytes},
          {"seconds", plan.seconds},
          {"memory", plan.memory},
          {"seconds_alone", plan.seconds_alone},
          {"best_workers", plan.workers - std::ssize(plan.slowing)},
          {"verdict", plan.verdict()},
          {"advice", plan.advice}};
}

}  // namespace

void print_plan(const std::filesystem::path& job_file, std::span<const std::string> settings, const Cluster& cluster,
                bool as_json) {
  JobFile job = read_job(job_file, settings);
  TrainingOptions& options = job.training;
  if (!options.mesh.empty() || !options.layout.empty() || !options.shares.empty()) {
    log("this is the planner's own choice; it leaves the job's mesh, layout and shares aside");
  }
  if (preset_of(options) == Preset::pipeline)
    log("this plan is for data parallelism; a job plans its pipeline when it starts");
  if (job.device != Processor::cpu) log("this plan is for CPUs like this one; it leaves train.device aside");
  PlanChanges changes;
  if (preset_of(options) == Preset::local_sgd) {
    changes = {.strategy = options.strategy, .compression = options.compression, .local_steps = options.local_steps};
    options = {.clip_norm = options.clip_norm};
  }
  if (!has_plan(options))
    fail(job.train_place, ": only strategies auto, hybrid, allreduce, pipeline and local-sgd have a plan");
  options.mesh.clear();
  options.layout.clear();
  options.shares.clear();
  const Dataset data = load_dataset(job, init({}));
  Learner learner(job.model, data.encoding, job.sampling.seed);
  // The same full batch every time, since a short one would be no measure.
  const Share batch = Sampler(0, 1, std::ssize(data.train.indices), job.sampling).next().value_or(Share{});
  constexpr double kWarmUpSeconds = 0.3;
  for (const Deadline warm(kWarmUpSeconds); !warm.passed();) learner.backward(data.train, batch.indices, 1, 0);
  learner.distribute(init({}), job, batch.total);
  for (bool planned = false; !planned; planned = learner.step(0).planned) {
    for (std::int64_t pass = 0; pass < job.accumulate; ++pass) {
      if (!learner.next_share()) learner.next_share();
      learner.backward(data.train, batch.indices, 1, 0);
    }
  }
  const PlanSummary plan = learner.plan(cluster, changes);
  std::cout << (as_json ? trainer::as_json(plan).dump() + "\n" : plan.table());
}

}  // namespace covey::trainer
