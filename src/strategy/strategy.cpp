#include "strategy/strategy.h"

#include <array>
#include <cmath>

#include "base/environment.h"
#include "base/termination.h"
#include "base/text.h"
#include "config/agreement.h"
#include "covey/serve.h"
#include "elastic/elastic.h"
#include "engine/recorder.h"
#include "gpu_step/on_gpu.h"
#include "group/discovery.h"

namespace covey {
namespace {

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

std::unique_ptr<Strategy> choose_strategy(const Group& group, const ModelDescription& model,
                                          const TrainingOptions& options) {
  if (trains_elastically(group, model, options)) return std::make_unique<Elastic>(group, model, options);
  if (is_synchronous(options)) return std::make_unique<SyncStep>(group, model, options);
  return make_asynchronous(group, model, options);
}

}  // namespace

void Strategy::add_value(std::string_view name, double /*value*/) {
  constexpr std::size_t kMaxNameBytes = 256;
  if (name.empty() || name.size() > kMaxNameBytes)
    fail("a logged value's name has ", name.size(), " bytes; it must have 1 to ", kMaxNameBytes);
}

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
    end_process(0);
  }
  if (group.role() != Role::worker) {
    fail("this task is ", group.role() == Role::evaluator ? "an evaluator" : "a parameter server",
         " in its cluster description, and only chiefs and workers train");
  }
  // A worker that joins is alone so far.
  const auto& job = group.communicator()->job;
  check_options(options, job && job->joins ? kMaxRanks : group.size());
  if (!std::isfinite(options.clip_norm) || options.clip_norm < 0) {
    fail("clip_norm is ", options.clip_norm, "; it must be above 0, or 0 for no clipping");
  }
  refuse_aliases(model.parameters);
  if (const auto instructions = get_variable("COVEY_SIMD")) {
    if (parse_choice<int>("COVEY_SIMD", *instructions, std::array{"best", "baseline"}) == 1)
      kernels::use_baseline_instructions();
  }
  check_same_model(group, summarise(model, options));
  net::keep_freed_memory();
  return recorded(group, model, options, [&] {
    return on_its_device(group, model, options, [&](const ModelDescription& on_host, const TrainingOptions& fitted) {
      return choose_strategy(group, on_host, fitted);
    });
  });
}

std::unique_ptr<Strategy> make_asynchronous(const Group& group, const ModelDescription& model,
                                            const TrainingOptions& options) {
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
