#include "tuning/prediction.h"

#include "base/text.h"
#include "exchange/compression.h"
#include "plan/layout.h"
#include "plan/planner.h"

namespace covey {
namespace {

bool can_split(const Worker& worker, const Configuration& config) { return !config.survives_losses && !worker.gpu; }

}  // namespace

TrainingOptions options_after(const PlanChanges& changes, const Configuration& config) {
  TrainingOptions options{.strategy = changes.strategy.empty() ? config.strategy : changes.strategy,
                          .combine = config.combine,
                          .compression = changes.compression.value_or(config.compression),
                          .local_steps = changes.local_steps};
  if (kind_of(options.compression).has_rank) options.compression_rank = config.compression_rank;
  if (!has_plan(options) && preset_of(options) != Preset::local_sgd)
    fail("Covey predicts the strategies auto, hybrid, allreduce, pipeline and local-sgd, and not ", options.strategy);
  resolve(options, {});
  return options;
}

PlanSummary predict_data_parallel(const Worker& worker, const Configuration& config, plan::Profile profile,
                                  const plan::WhatIf& what_if) {
  const TrainingOptions options = options_after(what_if.changes, config);
  plan::Model model = worker.model;
  for (std::size_t parameter = 0; parameter < model.size(); ++parameter)
    model[parameter].compressed = cost_of_compression(worker.arena.parameter(parameter), options);
  if (what_if.cluster) profile = plan::imagine(std::move(profile), *what_if.cluster);
  if (const auto rows = what_if.changes.batch_size) profile = plan::with_batch_size(std::move(profile), model, *rows);
  const Preset preset = preset_of(options);
  if (preset == Preset::local_sgd)
    return plan::predict_local_sgd(model, profile, options.local_steps.value_or(kDefaultLocalSgdSteps));
  profile.may_choose = preset != Preset::allreduce;
  profile.may_split = preset == Preset::hybrid && can_split(worker, config);
  return plan::summarise(model, plan::choose(model, profile), &profile);
}

plan::Remedies remedies_for(const Worker& worker, const Configuration& config, const PlanChanges& changes) {
  const TrainingOptions options = options_after(changes, config);
  const Preset preset = preset_of(options);
  plan::Remedies remedies;
  if (preset == Preset::allreduce || preset == Preset::pipeline) remedies.strategies.emplace_back("auto");
  if (preset != Preset::hybrid && has_plan(options) && can_split(worker, config))
    remedies.strategies.emplace_back("hybrid");
  for (const Compression compression : {Compression::bfloat16, Compression::int8, Compression::powersgd}) {
    const CompressionKind& kind = kind_of(compression);
    const bool fits = has_plan(options) ? preset != Preset::pipeline : kind.works_with_servers;
    if (fits && compression > options.compression && (!kind.only_adds || plan::adds_gradients(options.combine)))
      remedies.compressions.emplace_back(kind.name, compression);
  }
  remedies.local_sgd = has_plan(options) && options.combine == Combine::mean && !config.sync_batch_norm &&
                       kind_of(options.compression).works_with_servers;
  return remedies;
}

}  // namespace covey
