#include "strategy/strategy.h"

#include <array>
#include <cmath>

#include "base/digest.h"
#include "base/environment.h"
#include "base/text.h"
#include "covey/serve.h"
#include "group/on_rank.h"
#include "strategy/asynchronous.h"

namespace covey {
namespace {

std::string summarise(const ModelDescription& model, const TrainingOptions& options) {
  std::string summary = cat("strategy ", options.strategy, ", combine ", static_cast<int>(options.combine),
                            ", clip_norm ", options.clip_norm, ", sync_batch_norm ", options.sync_batch_norm,
                            ", overlap_forward ", model.overlap_forward, ", shares [", join(options.shares),
                            "], mesh '", options.mesh, "', compression ", static_cast<int>(options.compression));
  summary += describe_settings(options);
  for (const auto& [pattern, choice] : options.layout) summary += cat("\nthe layout ", pattern, " = ", choice);
  for (const LayerDescription& layer : model.layers) summary += cat("\na layer ", layer.name);
  for (const auto* tensors : {&model.parameters, &model.buffers}) {
    for (const Tensor& tensor : *tensors) {
      summary += cat("\n", tensor.name, " as ", tensor.type());
      if (tensor.data == nullptr && tensor.count() > 0) summary += " with no values";
      if (!tensor.strides.empty()) summary += cat(" with strides [", join(tensor.strides), "]");
    }
  }
  return summary + "\nnothing more";
}

void refuse_aliases(std::span<const Tensor> parameters) {
  std::map<const std::byte*, std::string> names;
  for (const Tensor& tensor : parameters) {
    if (tensor.data == nullptr || tensor.count() == 0) continue;
    if (const auto [first, fresh] = names.emplace(tensor.data, tensor.name); !fresh) {
      fail(first->second, " and ", tensor.name,
           " are two parameters over the same memory; to tie them, give both places the same one");
    }
  }
}

// Every rank throws the same error, which quotes the first difference from rank 0.
void check_all_alike(const Group& group, const std::string& own) {
  std::array hash = {checksum(own)};
  std::vector<std::uint32_t> hashes(group.size());
  group.all_gather(hash, hashes);
  const auto other = std::ranges::find_if(hashes, [&](std::uint32_t value) { return value != hashes[0]; });
  if (other == hashes.end()) return;
  const int rank = static_cast<int>(other - hashes.begin());
  const auto first = split(on_rank(group, 0, [&] { return own; }), '\n');
  const auto second = split(on_rank(group, rank, [&] { return own; }), '\n');
  const auto [ours, theirs] = std::ranges::mismatch(first, second);
  if (ours == first.end() || theirs == second.end()) fail("the workers' models differ");
  fail("the workers' models or options differ: ", group.communicator()->name(0), " has ", *ours, ", but ",
       group.communicator()->name(rank), " has ", *theirs);
}

}  // namespace

Combine parse_combine(std::string_view name) {
  return parse_choice<Combine>("combine", name, std::array{"mean", "sum", "min", "max", "best"});
}

Compression parse_compression(std::string_view name) {
  return parse_choice<Compression>("compression", name, std::array{"none", "bfloat16", "int8"});
}

std::unique_ptr<Strategy> make_strategy(const Group& group, const ModelDescription& model,
                                        const TrainingOptions& options) {
  if (group.role() == Role::server && may_use_servers_apart(options)) {
    GroupOptions own = discover();
    own.interrupt = group.communicator()->engine().settings().interrupt;
    serve(own);
    std::exit(0);
  }
  if (group.role() != Role::worker) {
    fail("this task is ", group.role() == Role::evaluator ? "an evaluator" : "a parameter server",
         " in its cluster description, and only chiefs and workers train");
  }
  check_options(options, group.size());
  if (!std::isfinite(options.clip_norm) || options.clip_norm < 0) {
    fail("clip_norm is ", options.clip_norm, "; it must be above 0, or 0 for no clipping");
  }
  refuse_aliases(model.parameters);
  if (const auto instructions = get_variable("COVEY_SIMD")) {
    if (parse_choice<int>("COVEY_SIMD", *instructions, std::array{"best", "baseline"}) == 1)
      kernels::use_baseline_instructions();
  }
  check_all_alike(group, summarise(model, options));
  net::keep_freed_memory();
  if (is_synchronous(options)) return std::make_unique<AllReduce>(group, model, options);
  switch (preset_of(options)) {
    case Preset::parameter_server: return make_parameter_server(group, model, options);
    case Preset::downpour: return make_downpour(group, model, options);
    case Preset::hogwild: return make_hogwild(group, model, options);
    case Preset::distributed_hogwild: return make_distributed_hogwild(group, model, options);
    case Preset::local_sgd: return make_local_sgd(group, model, options);
    default: return make_federated(group, model, options);
  }
}

}  // namespace covey
