#include "torch/chain.h"

#include <cmath>

#include "base/text.h"

namespace covey::torch {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

std::string find_obstacle(const Binding& binding, bool can_redo_steps) {
  if (binding.device().is_cuda()) return "LibTorch models get one only on CPUs";
  if (binding.synchronises_batch_norm()) return "synchronised batch norm needs every worker to run every layer";
  if (binding.strategy().parts().recovery != nullptr && !can_redo_steps)
    return "with --min a pipeline redoes the steps that it loses, which needs the optimizer's sampler";
  return "";
}

double train_on_own_share(Binding& binding, const ChainCall& call) {
  Strategy& strategy = binding.strategy();
  bool must_run = binding.synchronises_batch_norm();
  for (std::size_t index = 0; index < binding.size(); ++index) must_run |= strategy.split_layers().is_split(index);
  const auto rows = static_cast<double>(call.inputs.size(0));
  const double samples = rows > 0 ? call.samples_in(call.targets) : 0;
  at::Tensor value = call.inputs;
  if (samples > 0 || must_run) {
    for (const Chain::Link& link : call.chain.links) value = link.forward(value);
    value = samples > 0 ? call.loss(value, call.targets) : value.sum() * 0;
  }
  strategy.requests().loss = samples > 0 ? value.item<double>() : 0;
  const std::vector<PassReport> reports = strategy.weigh_pass({samples, strategy.requests().loss, rows});
  if (samples > 0 || must_run) value.backward();
  return mean_loss(reports);
}

// Returns nothing if the job is data parallel.
std::optional<double> train_in_stages(Binding& binding, const ChainCall& call, const std::vector<bool>& is_trained,
                                      bool can_redo_steps, const std::function<void()>& restart_clock) {
  Strategy& strategy = binding.strategy();
  pipeline::StagePlanner& planner = strategy.parts().pipeline->planner();
  if (!planner.stages() && !planner.awaits_rehearsal()) return std::nullopt;
  const auto own_rows = static_cast<double>(call.inputs.size(0));
  // All workers weigh alike, and the place of the loss carries each one's samples.
  const auto reports = strategy.weigh_pass({1, own_rows > 0 ? call.samples_in(call.targets) : 0, own_rows});
  if (reports.empty()) return kNaN;
  std::vector<std::int64_t> rows(reports.size());
  std::ranges::transform(reports, rows.begin(), [](const PassReport& report) { return std::llround(report.rows); });
  if (planner.awaits_rehearsal() && std::ranges::max(rows) > 0 &&
      std::ranges::count(reports, 0, &PassReport::samples) == 0) {
    if (!planner.declines(find_obstacle(binding, can_redo_steps))) rehearse(binding, call, rows, is_trained);
    restart_clock();
  }
  const std::optional<pipeline::Stages>& stages = planner.stages();
  if (!stages) return std::nullopt;

  const double samples_for_each = mean_loss(reports);
  strategy.gradients().count_in(own_rows);
  strategy.gradients().hold(1);
  const std::shared_ptr<void> holding(nullptr, [&](void*) { strategy.gradients().hold(-1); });
  const double sum = run_stage(binding, call, *stages, rows, 1 / samples_for_each);
  return strategy.requests().loss = sum / (samples_for_each * static_cast<double>(rows.size()));
}

}  // namespace

Chain::Chain(::torch::nn::Sequential model) {
  const std::vector<std::string> names = model->named_children().keys();
  for (::torch::nn::AnyModule& module : *model) {
    links.push_back({names.at(links.size()), [model, &module](const at::Tensor& x) { return module.forward(x); },
                     module.ptr()->parameters()});
  }
}

double forward_backward(Binding& binding, const ChainCall& call, const std::vector<bool>& is_trained,
                        bool can_redo_steps) {
  if (call.inputs.dim() == 0 || call.targets.dim() == 0 || call.inputs.size(0) != call.targets.size(0)) {
    fail("the inputs have the shape ", call.inputs.sizes(), " and the targets ", call.targets.sizes(),
         "; both need the batch's rows along their first axis");
  }
  if (call.inputs.requires_grad())
    fail("the inputs require a gradient, and their rows may be computed on another worker");
  Strategy& strategy = binding.strategy();
  Pipeline& pipeline = *strategy.parts().pipeline;
  const auto work_so_far = [&] { return Seconds(Clock::now().time_since_epoch()).count() - pipeline.seconds_waited(); };
  double began = work_so_far();
  const std::shared_ptr<void> ending(nullptr, [&](void*) { strategy.gradients().end_weighed_pass(); });
  try {
    const auto staged = train_in_stages(binding, call, is_trained, can_redo_steps, [&] { began = work_so_far(); });
    const double loss = staged ? *staged : train_on_own_share(binding, call);
    pipeline.count_call(static_cast<double>(call.inputs.size(0)), work_so_far() - began);
    return loss;
  } catch (const PeerError&) {
    if (strategy.parts().recovery == nullptr) throw;
    return kNaN;  // The step will be redone.
  }
}

}  // namespace covey::torch
