#include "engine/make_strategy.h"

#include "async/asynchronous.h"
#include "base/environment.h"
#include "base/termination.h"
#include "config/agreement.h"
#include "covey/serve.h"
#include "elastic/elastic.h"
#include "engine/recorder.h"
#include "exchange/compression.h"
#include "gpu_step/gpu_setup.h"
#include "group/discovery.h"

namespace covey {
namespace {

// Returns the facts that this worker knows without asking the others.
Facts facts_of(const Group& group, const ModelDescription& model, const TrainingOptions& options) {
  const auto is_compressed = [&](const Tensor& tensor) { return cost_of_compression(tensor, options).has_value(); };
  const std::optional<GroupOptions>& job = group.communicator()->job;
  const bool joins = job && job->joins;
  std::size_t frozen_bytes = 0;
  for (std::size_t index = 0; index < model.is_frozen.size(); ++index)
    frozen_bytes += model.is_frozen[index] ? model.parameters.at(index).bytes() : 0;
  return {.workers = joins ? kMaxRanks : group.size(),  // A worker that joins is alone so far.
          .is_elastic = job && job->is_elastic(),
          .joins = joins,
          .can_redo_steps = model.can_redo_steps,
          .has_own_optimizer = model.has_own_optimizer,
          .overlap_forward = model.overlap_forward,
          .has_half = std::ranges::any_of(model.parameters, is_half, &Tensor::dtype),
          .has_float64 = std::ranges::count(model.parameters, DType::float64, &Tensor::dtype) > 0,
          .compresses_nothing =
              options.compression != Compression::none && std::ranges::none_of(model.parameters, is_compressed),
          .is_mostly_frozen = 2 * frozen_bytes > Arena::bytes_for(model.parameters)};
}

std::unique_ptr<Strategy> make_configured(const Group& group, const ModelDescription& model,
                                          const TrainingOptions& options, Facts facts) {
  GpuSetup gpus(group, model, facts);
  Configuration config = resolve(options, facts);
  if (config.is_resident && !gpus.connect(facts)) config = resolve(options, facts);
  config.notices = std::make_shared<Notices>(group, options, facts);
  if (facts.is_elastic && preset_of(config) == Preset::federated) mark_job_as_federated(group);
  return gpus.make_strategy(model, config, [&](const ModelDescription& on_host) -> std::unique_ptr<Strategy> {
    if (config.survives_losses) return std::make_unique<Elastic>(group, on_host, config);
    if (is_synchronous(config)) return std::make_unique<SyncStep>(group, on_host, config);
    return make_asynchronous(group, on_host, config);
  });
}

}  // namespace

std::unique_ptr<Strategy> make_strategy(const Group& group, const ModelDescription& model,
                                        const TrainingOptions& options) {
  if (group.role() == Role::server && may_use_servers_apart(options)) {
    GroupOptions own = discover();
    own.interrupt = group.communicator()->engine().settings().interrupt;
    serve(own);
    end_process(0);
  }
  if (group.role() != Role::worker) {
    fail("this task is ", group.role() == Role::evaluator ? "an evaluator" : "a parameter server",
         " in its cluster description, and only chiefs and workers train");
  }
  if (group.communicator()->is_elastic()) fail("with --min, a job has one distributed optimizer, and this is a second");
  const Facts facts = facts_of(group, model, options);
  resolve(options, facts);  // Most refusals need no other worker.
  refuse_aliases(model.parameters);
  if (const auto instructions = get_variable("COVEY_SIMD")) {
    if (parse_choice<int>("COVEY_SIMD", *instructions, std::array{"best", "baseline"}) == 1)
      kernels::use_baseline_instructions();
  }
  check_same_model(group, summarise(model, options));
  net::keep_freed_memory();
  return recorded(group, model, options, [&] { return make_configured(group, model, options, facts); });
}

}  // namespace covey
