#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <map>

#include "covey/privacy.h"
#include "engine/make_strategy.h"
#include "gpu/gpu.h"
#include "layers/batch_norm.h"
#include "python/bindings.h"
#include "python/engine.h"
#include "state/weights_mover.h"

namespace covey::python {
namespace {

using Path = std::filesystem::path;
using Tensors = std::vector<Tensor>;
using Doubles = nb::ndarray<double, nb::c_contig, nb::device::cpu>;

std::span<double> span_of(const Doubles& array) { return {array.data(), array.size()}; }
std::byte* bytes_at(std::uintptr_t address) { return std::bit_cast<std::byte*>(address); }

// Turns a method of the strategy, or of the part that `part_of` returns, into one of Engine.
template <class Part, class Result, class... Arguments, class PartOf = std::identity>
auto forward(Result (Part::*method)(Arguments...), PartOf part_of = {}) {
  return [=](const Engine& engine, Arguments... arguments) {
    return (std::invoke(part_of, *engine.strategy).*method)(std::move(arguments)...);
  };
}
template <class Part, class Result, class... Arguments, class PartOf = std::identity>
auto forward(Result (Part::*method)(Arguments...) const, PartOf part_of = {}) {
  return [=](const Engine& engine, Arguments... arguments) {
    return (std::invoke(part_of, *engine.strategy).*method)(arguments...);
  };
}

// Returns a part of the strategy that keeps the strategy alive, or None.
template <class Part>
auto shared(Part* Strategy::Parts::* part) {
  return [part](const Engine& engine) -> std::optional<std::shared_ptr<Part>> {
    Part* const own = engine.strategy->parts().*part;
    if (own == nullptr) return std::nullopt;
    return std::shared_ptr<Part>(engine.strategy, own);
  };
}

// The result returns false for a model on the CPU.
auto on_accelerator(bool (Accelerator::*method)()) {
  return [method](const Engine& engine) {
    Accelerator* const accelerator = engine.strategy->parts().accelerator;
    return accelerator != nullptr && (accelerator->*method)();
  };
}

auto learn(bool Facts::* fact) {
  return [fact](const Engine& engine) { engine.strategy->parts().notices->learn(fact); };
}

template <class... Framework>
using Bytes = nb::ndarray<Framework..., std::uint8_t, nb::ndim<1>>;

// The array keeps the memory alive, so a model outlives its optimizer. `gpu` is its number, or negative for none.
template <class... Framework>
Bytes<Framework...> as_array(const std::shared_ptr<std::byte>& memory, std::size_t bytes, int gpu) {
  using Shared = std::shared_ptr<std::byte>;
  const nb::capsule owner(new Shared(memory), [](void* held) noexcept { delete static_cast<Shared*>(held); });
  return {memory.get(),
          {bytes},
          owner,
          {},
          nb::dtype<std::uint8_t>(),
          gpu < 0 ? nb::device::cpu::value : nb::device::cuda::value,
          std::max(gpu, 0)};
}

template <class... Framework>
Bytes<Framework...> arena_bytes(const Engine& engine, std::size_t parameter, bool gradient, int gpu) {
  return as_array<Framework...>(engine.strategy->memory(gradient ? Arena::gradients : Arena::weights, parameter),
                                engine.strategy->arena().parameter(parameter).bytes(), gpu);
}

// `settings` is a parameter group of torch.optim, with its betas taken apart.
Rule make_rule(const std::string& kind, const nb::dict& settings) {
  Rule rule{.kind = parse_rule_kind(kind)};
  for (const auto& [name, field] : kRuleNumbers) {
    if (settings.contains(name)) rule.*field = nb::cast<double>(settings[name]);
  }
  for (const auto& [name, field] : kRuleFlags) {
    if (settings.contains(name)) rule.*field = nb::cast<int>(settings[name]) != 0;
  }
  return rule;
}

void bind_values(nb::module_& module) {
  const nb::class_<Tensor> tensor(module, "Tensor");
  module.def("tensor", [](std::string name, const std::string& dtype, std::vector<std::int64_t> shape,
                          std::vector<std::int64_t> strides, std::uintptr_t address) {
    const bool is_boolean = dtype == "bool";
    return Tensor{std::move(name),   is_boolean ? DType::uint8 : parse_dtype(dtype),
                  std::move(shape),  std::move(strides),
                  bytes_at(address), is_boolean};
  });
  nb::class_<Rule>(module, "Rule").def_prop_ro("state_names", &state_names);
  module.def("rule", &make_rule);
  nb::class_<TrainingOptions>(module, "TrainingOptions")
      .def("set", &set_setting)
      .def_rw("out", &TrainingOptions::out)
      .def_rw("trace", &TrainingOptions::trace)
      .def_rw("buffers", &TrainingOptions::buffers)
      .def_prop_ro("is_synchronous", &is_synchronous)
      .def_prop_ro("pushes_gradients",
                   [](const TrainingOptions& options) {
                     const Preset preset = preset_of(options);
                     return preset == Preset::downpour ||
                            (preset == Preset::parameter_server && !is_synchronous(options));
                   })
      .def_prop_ro("is_federated",
                   [](const TrainingOptions& options) { return preset_of(options) == Preset::federated; });
  nb::class_<Facts>(module, "Facts")
      .def(nb::init<>())
      .def_rw("workers", &Facts::workers)
      .def_rw("is_elastic", &Facts::is_elastic)
      .def_rw("has_own_optimizer", &Facts::has_own_optimizer)
      .def_rw("overlap_forward", &Facts::overlap_forward)
      .def_rw("gpu_workers", &Facts::gpu_workers)
      .def_rw("autocast", &Facts::autocast)
      .def_rw("compiled", &Facts::compiled)
      .def_rw("reads_gradients", &Facts::reads_gradients);
  module.def("resolve",
             [](const TrainingOptions& options, const Facts& facts) { return resolve(options, facts).notes; });
  module.def("setting_names", &setting_names);
  module.def("privacy_epsilon", &privacy_epsilon, nb::arg("fraction"), nb::arg("noise"), nb::arg("rounds"),
             nb::arg("delta"), "The epsilon that so many rounds of private federated training spend.");
  module.def("training_options",
             [](std::string strategy, const std::string& combine, double clip_norm, bool sync_batch_norm,
                std::vector<double> shares, std::string mesh, std::vector<std::pair<std::string, std::string>> layout,
                const std::string& compression) {
               return TrainingOptions{
                   std::move(strategy), parse_combine(combine), clip_norm,         sync_batch_norm,
                   std::move(shares),   std::move(mesh),        std::move(layout), parse_compression(compression)};
             });
  nb::class_<StepResult>(module, "StepResult")
      .def_ro("committed", &StepResult::committed)
      .def_ro("applied", &StepResult::applied)
      .def_ro("planned", &StepResult::planned)
      .def_ro("stop", &StepResult::stop)
      .def_ro("late", &StepResult::late)
      .def_ro("exhausted", &StepResult::exhausted)
      .def_ro("samples", &StepResult::samples)
      .def_ro("loss", &StepResult::loss)
      .def_ro("gradient_norm", &StepResult::gradient_norm);
}

void bind_sampler(nb::module_& module) {
  using Pair = std::pair<std::int64_t, std::int64_t>;
  nb::class_<Share>(module, "Share").def_ro("indices", &Share::indices).def_ro("total", &Share::total);
  nb::class_<Sampler>(module, "Sampler")
      .def("at", [](Sampler& sampler, std::int64_t epoch, std::int64_t offset) { return sampler.at({epoch, offset}); })
      .def("seek", [](Sampler& sampler, std::int64_t epoch, std::int64_t offset) { sampler.seek({epoch, offset}); })
      .def_prop_ro("position",
                   [](const Sampler& sampler) { return Pair(sampler.position().epoch, sampler.position().offset); })
      .def_prop_ro("seed", [](const Sampler& sampler) { return sampler.options().seed; })
      .def_prop_ro("batches_per_epoch", &Sampler::batches_per_epoch);
  module.def(
      "sampler",
      [](const Group& group, std::int64_t samples, std::int64_t batch_size, bool shuffle, std::uint64_t seed,
         bool drop_last, std::vector<double> shares, bool own_data, std::vector<std::int64_t> parts,
         std::int64_t multiple_of) {
        return Sampler(
            group.rank(), group.size(), samples,
            {batch_size, shuffle, seed, drop_last, std::move(shares), own_data, std::move(parts), multiple_of});
      },
      nb::arg("group"), nb::arg("samples"), nb::arg("batch_size"), nb::arg("shuffle"), nb::arg("seed"),
      nb::arg("drop_last"), nb::arg("shares"), nb::arg("own_data"), nb::arg("parts"), nb::arg("multiple_of") = 1);
}

void bind_habits(nb::module_& module) {
  nb::class_<Habits>(module, "Habits")
      .def_rw("reports_clearing", &Habits::reports_clearing)
      .def_rw("touched_weights", &Habits::touched_weights)
      .def_rw("looks_back", &Habits::looks_back)
      .def_rw("seed", &Habits::seed)
      .def_rw("data", &Habits::data)
      .def_ro("uncombined", &Habits::uncombined)
      .def("forget_state_edits", [](Habits& habits) { habits.state.clear(); })
      .def("edit_state", [](Habits& habits, std::size_t parameter, std::int64_t updates,
                            const std::array<std::optional<Tensor>, kStateSlots>& slots) {
        EditedState::Edit edit{.updates = updates};
        for (std::size_t slot = 0; slot < kStateSlots; ++slot) {
          if (const auto& whole = slots[slot]) edit.slots[slot].assign(whole->span().begin(), whole->span().end());
        }
        habits.state.put(parameter, std::move(edit));
      });
}

void bind_engine(nb::module_& module) {
  nb::class_<WeightsMover>(module, "WeightsMover")
      .def(nb::init<Tensors>())
      .def("place",
           [](const WeightsMover& mover, std::size_t parameter) {
             return as_array<nb::numpy>(mover.place(parameter), mover.bytes(parameter), -1);
           })
      .def("move", &WeightsMover::move, WithoutGil());
  nb::class_<Engine>(module, "Engine")
      .def("arena_bytes", &arena_bytes<nb::numpy>, nb::arg("parameter"), nb::arg("gradient"), nb::arg("gpu") = -1)
      .def("arena_dlpack", &arena_bytes<>)
      .def("is_on_gpu", [](const Engine& engine) { return engine.strategy->parts().accelerator != nullptr; })
      .def("use_stream",
           [](const Engine& engine, std::uintptr_t stream) { engine.strategy->use_stream(bytes_at(stream)); })
      .def("run_ahead", on_accelerator(&Accelerator::run_ahead))
      .def("was_skipped", on_accelerator(&Accelerator::was_skipped), WithoutGil())
      .def("gradient_ready", forward(&LocalGradients::ready, &Strategy::gradients))
      .def("gradient_changed", forward(&LocalGradients::changed, &Strategy::gradients))
      .def("gradient_dropped", forward(&LocalGradients::dropped, &Strategy::gradients))
      .def("has_gradient", forward(&LocalGradients::exists, &Strategy::gradients))
      .def("gradient_is_in_arena", forward(&LocalGradients::is_in_arena, &Strategy::gradients))
      .def("gradients_are_reduced", forward(&LocalGradients::reduced, &Strategy::gradients))
      .def("pass_weight", forward(&LocalGradients::pass_weight, &Strategy::gradients))
      .def("hold_gradients", [](const Engine& engine, bool hold) { engine.strategy->gradients().hold(hold ? 1 : -1); })
      .def("step_split_layers", forward(&ModelLayout::step_split_layers, &Strategy::layout), WithoutGil())
      .def("plan", forward(&ModelLayout::plan, &Strategy::layout), WithoutGil())
      .def("overlaps_forward", forward(&ModelLayout::overlaps_forward, &Strategy::layout))
      .def("wait_for_weights", forward(&ModelLayout::wait_for_weights, &Strategy::layout),
           nb::arg("parameter") = nb::none(), WithoutGil())
      .def("whole_layers",
           [](const Engine& engine) {
             return std::shared_ptr<WholeLayers>(engine.strategy, &engine.strategy->whole_layers());
           })
      .def("split_layers",
           [](const Engine& engine) {
             return std::shared_ptr<SplitLayers>(engine.strategy, &engine.strategy->split_layers());
           })
      .def("recovery", shared(&Strategy::Parts::recovery))
      .def("habits", shared(&Strategy::Parts::habits))
      .def("pipeline", shared(&Strategy::Parts::pipeline))
      .def("weigh_pass", forward(&Strategy::weigh_pass), WithoutGil())
      .def("end_weighed_pass", forward(&LocalGradients::end_weighed_pass, &Strategy::gradients))
      .def("count_in", forward(&LocalGradients::count_in, &Strategy::gradients))
      .def("note_autocast", learn(&Facts::autocast))
      .def("note_compiled", learn(&Facts::compiled))
      .def("set_samples", forward(&Strategy::set_samples), WithoutGil())
      .def("set_batch", forward(&Strategy::set_batch), nb::arg("rows"), nb::arg("total"), nb::arg("sampler").none())
      .def("set_loss", [](const Engine& engine, double loss) { engine.strategy->requests().loss = loss; })
      .def("request_stop", [](const Engine& engine) { engine.strategy->requests().stop = true; })
      .def("log", forward(&Strategy::add_value))
      .def("set_rules", forward(&Strategy::set_rules))
      .def("was_asked_to_stop", [](const Engine& engine) { return engine.strategy->status().was_asked_to_stop; })
      .def("epsilon", [](const Engine& engine) { return engine.strategy->status().epsilon; })
      .def("reduce_gradients", forward(&Strategy::reduce_gradients), WithoutGil())
      .def("step", forward(&Strategy::step), WithoutGil())
      .def("stand_in", forward(&Strategy::stand_in), WithoutGil())
      .def("steps", forward(&Strategy::steps))
      .def("move_buffers",
           [](const Engine& engine, const std::vector<std::pair<std::uintptr_t, std::size_t>>& places) {
             std::vector<std::span<std::byte>> spans;
             spans.reserve(places.size());
             for (const auto& [address, bytes] : places) spans.emplace_back(bytes_at(address), bytes);
             engine.strategy->move_buffers(spans);
           })
      .def(
          "updates",
          [](const Engine& engine, std::size_t parameter) {
            return engine.strategy->optimizer_state().updates(parameter);
          },
          WithoutGil())
      .def(
          "set_updates",
          [](const Engine& engine, std::size_t parameter, std::int64_t count) {
            engine.strategy->optimizer_state().set_updates(parameter, count);
          },
          WithoutGil())
      .def(
          "read_state",
          [](const Engine& engine, std::size_t parameter, std::size_t slot, const Tensor& whole) {
            engine.strategy->optimizer_state().read(parameter, slot, whole.span());
          },
          WithoutGil())
      .def(
          "write_state",
          [](const Engine& engine, std::size_t parameter, std::size_t slot, const std::optional<Tensor>& whole) {
            engine.strategy->optimizer_state().write(parameter, slot, whole ? whole->span() : std::span<std::byte>());
          },
          nb::arg("parameter"), nb::arg("slot"), nb::arg("whole").none(), WithoutGil())
      .def(
          "remember_base", [](Engine& engine) { engine.base = engine.strategy->frozen_base(); }, WithoutGil())
      .def(
          "save",
          [](const Engine& engine, const Path& folder, Tensors model, Tensors others, Sampler* sampler,
             std::string extra, bool only_trained) {
            engine.strategy->save(folder, {.model = std::move(model),
                                           .others = std::move(others),
                                           .sampler = sampler,
                                           .extra = std::move(extra),
                                           .base = only_trained ? engine.base : FrozenBase()});
          },
          nb::arg("folder"), nb::arg("model"), nb::arg("others"), nb::arg("sampler").none(), nb::arg("extra"),
          nb::arg("only_trained") = false, WithoutGil())
      .def(
          "load",
          [](const Engine& engine, const Path& folder, Tensors model, Tensors others, Sampler* sampler) {
            engine.strategy->load(folder, {.model = std::move(model), .others = std::move(others), .sampler = sampler});
          },
          nb::arg("folder"), nb::arg("model"), nb::arg("others"), nb::arg("sampler").none(), WithoutGil());
  module.def(
      "engine",
      [](const Group& group, Tensors parameters, Tensors buffers, const TrainingOptions& options,
         bool has_local_batch_norm, bool overlap_forward, std::vector<LayerDescription> layers, std::size_t threads,
         std::uint64_t seed, bool has_own_optimizer, bool can_redo_steps, std::int64_t earlier_steps, int gpu,
         std::uintptr_t stream, std::vector<bool> is_frozen, bool fills_meta_parameters, const WeightsMover* mover) {
        return Engine{make_strategy(group,
                                    {.parameters = std::move(parameters),
                                     .buffers = std::move(buffers),
                                     .has_local_batch_norm = has_local_batch_norm,
                                     .overlap_forward = overlap_forward,
                                     .layers = std::move(layers),
                                     .threads = threads,
                                     .seed = seed,
                                     .has_own_optimizer = has_own_optimizer,
                                     .shared_weights = mover != nullptr ? mover->memory() : nullptr,
                                     .can_redo_steps = can_redo_steps,
                                     .earlier_steps = earlier_steps,
                                     .device = {gpu < 0 ? Device::Type::cpu : Device::Type::cuda, gpu},
                                     .stream = bytes_at(stream),
                                     .is_frozen = std::move(is_frozen),
                                     .fills_meta_parameters = fills_meta_parameters},
                                    options)};
      },
      nb::arg("group"), nb::arg("parameters"), nb::arg("buffers"), nb::arg("options"), nb::arg("has_local_batch_norm"),
      nb::arg("overlap_forward"), nb::arg("layers"), nb::arg("threads"), nb::arg("seed"), nb::arg("has_own_optimizer"),
      nb::arg("can_redo_steps"), nb::arg("earlier_steps"), nb::arg("gpu"), nb::arg("stream"),
      nb::arg("is_frozen") = std::vector<bool>(), nb::arg("fills_meta_parameters") = false,
      nb::arg("mover").none() = nb::none(), WithoutGil());
}

}  // namespace

void bind_training(nb::module_& module) {
  // The function is never released, since the last steps come after the interpreter has gone.
  module.def("when_gpu_is_full", [](nb::callable empty_cache) {
    gpu::when_out_of_memory([function = empty_cache.release()] {
      if (Py_IsInitialized() == 0) return;
      const nb::gil_scoped_acquire gil;
      function();
    });
  });
  bind_values(module);
  bind_sampler(module);
  bind_habits(module);
  bind_engine(module);
  module.def("has_checkpoint", &has_checkpoint, WithoutGil());
  module.def("read_extra", &read_extra, WithoutGil());
  module.def(
      "load_weights",
      [](const Path& folder, const Group& group, Tensors model) {
        TrainingState state{.model = std::move(model)};
        load_checkpoint(folder, group, state);
      },
      WithoutGil());
  module.def("merge_moments", [](const Group& group, double count, const Doubles& mean, const Doubles& variance) {
    const nb::gil_scoped_release released;
    return batch_norm::merge_moments(group, count, span_of(mean), span_of(variance));
  });
  module.def("merge_gradient_sums", [](const Group& group, double weight, double count, const Doubles& sums) {
    const nb::gil_scoped_release released;
    batch_norm::merge_gradient_sums(group, weight, count, span_of(sums));
  });
}

}  // namespace covey::python
