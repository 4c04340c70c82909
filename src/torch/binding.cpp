#include "torch/binding.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/function.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/version.h>

#include <set>

#include "base/openmp.h"
#include "base/text.h"
#include "covey/torch.h"
#include "engine/make_strategy.h"
#include "gpu/gpu.h"
#include "state/weights_mover.h"
#include "torch/operators.h"

// LibTorch's stable C interface has this where it has CUDA, and it needs none of CUDA's headers.
extern "C" __attribute__((weak)) std::int32_t aoti_torch_get_current_cuda_stream(std::int32_t index, void** stream);

namespace covey::torch {
namespace {

namespace nn = ::torch::nn;
using Named = std::vector<std::pair<std::string, at::Tensor>>;

Tensor describe(const std::string& name, const at::Tensor& tensor) {
  if (mark_of(tensor).kind == Mark::Kind::meta)
    return {.name = name, .dtype = core_dtype(name, tensor), .shape = tensor.sizes().vec()};
  if (!tensor.is_cpu() && !tensor.is_cuda())
    fail(name, " is on ", tensor.device(), "; only CPUs and CUDA are supported");
  if (tensor.layout() != at::kStrided || !tensor.is_non_overlapping_and_dense()) {
    fail(name, " is sparse, expanded or a slice with gaps; make it contiguous");
  }
  return {.name = name,
          .dtype = core_dtype(name, tensor),
          .shape = tensor.sizes().vec(),
          .strides = tensor.is_contiguous() ? std::vector<std::int64_t>() : tensor.strides().vec(),
          .data = static_cast<std::byte*>(tensor.data_ptr()),
          .is_boolean = tensor.scalar_type() == at::kBool};
}

std::vector<Tensor> describe_all(const Named& named) {
  std::vector<Tensor> tensors;
  tensors.reserve(named.size());
  for (const auto& [name, tensor] : named) tensors.push_back(describe(name, tensor));
  return tensors;
}

Named all_named(const nn::Module& model) {
  Named named = model.named_parameters().pairs();
  for (const auto& buffer : model.named_buffers()) named.push_back(buffer.pair());
  return named;
}

// Tied tensors count once, under their first name.
Named distinct(Named named) {
  std::set<const c10::TensorImpl*> seen;
  std::erase_if(named, [&](const auto& entry) { return !seen.insert(entry.second.unsafeGetTensorImpl()).second; });
  return named;
}

at::Device device_of(const Named& parameters) {
  const at::Device device = parameters.empty() ? at::kCPU : parameters[0].second.device();
  for (const auto& [name, tensor] : parameters) {
    if (tensor.device() != device)
      fail(parameters[0].first, " is on ", device, " and ", name, " on ", tensor.device(), "; a worker has one device");
  }
  return device;
}

void* current_stream(const at::Device& device) {
  void* stream = nullptr;
  if (device.is_cuda() && (aoti_torch_get_current_cuda_stream == nullptr ||
                           aoti_torch_get_current_cuda_stream(device.index(), &stream) != 0))
    fail("LibTorch does not tell its CUDA stream; link libtorch_cuda");
  return stream;
}

// The view keeps the memory alive, so the model outlives its optimizer.
at::Tensor view_of(Strategy& strategy, Arena::Half half, std::size_t index, const at::TensorOptions& options) {
  const Tensor& like = strategy.arena().parameter(index);
  const std::shared_ptr<std::byte> memory = strategy.memory(half, index);
  std::byte* const data = memory.get();
  const auto keeper = [memory](void*) {};
  return like.strides.empty() ? at::from_blob(data, like.shape, keeper, options, options.device())
                              : at::from_blob(data, like.shape, like.strides, keeper, options, options.device());
}

// Training's own memory hides a second copy of a model that trains, but not of one that is largely frozen.
std::shared_ptr<net::Memory> move_to_arena(const Named& parameters) {
  const WeightsMover mover(describe_all(parameters));
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const at::Tensor& tensor = parameters[index].second;
    const c10::Storage old = tensor.storage();
    const bool discards = old.use_count() == 2 && old.resizable() && !tensor.is_pinned();
    const std::shared_ptr<std::byte> place = mover.place(index);
    tensor.set_data(at::from_blob(
        place.get(), tensor.sizes(), tensor.strides(), [place](void*) {}, tensor.options().requires_grad(false)));
    mover.move(index, discards);
  }
  return mover.memory();
}

std::vector<LayerDescription> find_layers(const nn::Module& model, const Named& parameters) {
  const auto index_of = [&](const at::Tensor& tensor) -> std::optional<std::size_t> {
    const auto found =
        std::ranges::find_if(parameters, [&](const auto& named) { return named.second.is_same(tensor); });
    return found == parameters.end() ? std::nullopt : std::optional<std::size_t>(found - parameters.begin());
  };
  std::vector<LayerDescription> layers;
  const auto visit = [&](const std::string& name, const nn::Module& module) {
    const auto* linear = module.as<nn::Linear>();
    const auto* embedding = module.as<nn::Embedding>();
    if (const auto weight = linear != nullptr ? index_of(linear->weight) : std::nullopt)
      layers.push_back({name, false, *weight, index_of(linear->bias)});
    if (const auto weight = embedding != nullptr ? index_of(embedding->weight) : std::nullopt) {
      layers.push_back({name, true, *weight, std::nullopt, embedding->options.padding_idx().value_or(-1)});
    }
  };
  visit("", model);
  for (const auto& child : model.named_modules("", false)) visit(child.key(), *child.value());
  return layers;
}

void make_meta(const at::Tensor& parameter, at::IntArrayRef shape) {
  parameter.set_data(intercepted(at::zeros({1}).expand(shape), {.kind = Mark::Kind::meta}));
}

template <class Layer>
bool find_marker(const std::string& name, const nn::Module& module, Named& markers) {
  const auto* layer = module.as<Layer>();
  if (layer != nullptr) markers.emplace_back(name, layer->weight.defined() ? layer->weight : layer->running_mean);
  return layer != nullptr;
}

Named batch_norm_markers(const nn::Module& model) {
  Named markers;
  const auto visit = [&](const std::string& name, const nn::Module& module) {
    return find_marker<nn::BatchNorm1d>(name, module, markers) || find_marker<nn::BatchNorm2d>(name, module, markers) ||
           find_marker<nn::BatchNorm3d>(name, module, markers);
  };
  visit("the model", model);
  for (const auto& child : model.named_modules("", false)) visit(child.key(), *child.value());
  return markers;
}

}  // namespace

nn::Linear unmade_linear(std::int64_t inputs, std::int64_t outputs, bool bias) {
  nn::Linear layer(nn::LinearOptions(1, 1).bias(bias));
  layer->options.in_features(inputs).out_features(outputs);
  make_meta(layer->weight, {outputs, inputs});
  if (bias) make_meta(layer->bias, {outputs});
  return layer;
}

nn::Embedding unmade_embedding(std::int64_t rows, std::int64_t width) {
  nn::Embedding layer(1, 1);
  layer->options.num_embeddings(rows).embedding_dim(width);
  make_meta(layer->weight, {rows, width});
  return layer;
}

void gather_weights(const nn::Module& model) {
  for (const at::Tensor& parameter : model.parameters()) {
    if (mark_of(parameter).kind == Mark::Kind::weights) made_whole(parameter);
  }
}

std::string load_weights(const Group& group, nn::Module& model, const std::filesystem::path& folder) {
  const at::NoGradGuard no_grad;
  gather_weights(model);
  const Named named = all_named(model);
  Named on_host = named;
  for (auto& [name, tensor] : on_host) tensor = tensor.is_cpu() ? tensor : tensor.cpu();
  TrainingState state{.model = describe_all(on_host)};
  load_checkpoint(folder, group, state);
  for (std::size_t index = 0; index < named.size(); ++index) {
    if (!named[index].second.is_cpu()) named[index].second.copy_(on_host[index].second);
  }
  return state.extra;
}

Binding::Binding(const Group& group, nn::Module& model, const TrainingOptions& options) : named_(all_named(model)) {
  const Named parameters = distinct(model.named_parameters().pairs());
  const Named buffers = distinct(model.named_buffers().pairs());
  const Named markers = batch_norm_markers(model);
  has_batch_norm_ = !markers.empty();
  const auto& job = group.communicator()->job;
  const bool synchronise = options.sync_batch_norm && (group.size() > 1 || (job && job->is_elastic()));
  for (const auto& [name, marker] : markers) {
    if (synchronise && !marker.defined()) fail(name, " cannot be synchronised: it has no weight and no running mean");
  }
  gather_weights(model);
  const bool draws =
      std::ranges::any_of(parameters, [](const auto& named) { return mark_of(named.second).kind == Mark::Kind::meta; });
  device_ = device_of(parameters);
#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 209  // Before that, only CUDA's headers have it.
  if (device_.is_cuda()) gpu::when_out_of_memory([] { at::accelerator::emptyCache(); });
#endif
  use_openmp_threads(true);
  std::vector<bool> is_frozen;
  for (const auto& [name, tensor] : parameters) is_frozen.push_back(!tensor.requires_grad());
  const auto is_plain = [](const auto& named) { return mark_of(named.second).kind == Mark::Kind::none; };
  const bool moves_first =
      device_.is_cpu() && std::ranges::count(is_frozen, true) > 0 && std::ranges::all_of(parameters, is_plain);
  const std::shared_ptr<net::Memory> weights = moves_first ? move_to_arena(parameters) : nullptr;
  strategy_ = make_strategy(
      group,
      {.parameters = describe_all(parameters),
       .buffers = describe_all(buffers),
       .has_local_batch_norm = !markers.empty() && !synchronise,
       .layers = find_layers(model, parameters),
       .threads = static_cast<std::size_t>(at::get_num_threads()),
       .seed = draws ? static_cast<std::uint64_t>(at::randint(1LL << 62, {}, at::kLong).item<std::int64_t>()) : 0,
       .shared_weights = weights,
       .can_redo_steps = true,
       .device = {device_.is_cuda() ? Device::Type::cuda : Device::Type::cpu, device_.index()},
       .stream = current_stream(device_),
       .is_frozen = is_frozen},
      options);

  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const at::Tensor& tensor = parameters[index].second;
    const auto place = std::make_shared<Place>(
        Place{.strategy = strategy_, .index = index, .parameter = tensor.unsafeGetTensorImpl()});
    parameters_.push_back({.tensor = tensor, .place = place});
    parameters_.back().weights = view(Arena::weights, index);
    tensor.set_data(parameters_.back().weights);
    if (device_.is_cpu()) gradient_of(index);
  }
  for (const auto& buffer : buffers) buffers_.push_back(buffer.second);
  if (synchronise) {
    const auto pass_weight = [strategy = strategy_] { return strategy->gradients().pass_weight(); };
    batch_norm_ = std::make_shared<SynchronisedBatchNorm>(SynchronisedBatchNorm{group, pass_weight});
    for (const auto& marker : markers) synchronise_batch_norm(marker.second, batch_norm_);
  }
  follow_plan();
  notice_changes();
}

at::Tensor Binding::view(Arena::Half half, std::size_t index) const {
  const at::ScalarType type = parameters_[index].tensor.scalar_type();
  const Mark mark{half == Arena::weights ? Mark::Kind::weights : Mark::Kind::gradient, parameters_[index].place};
  return intercepted(view_of(*strategy_, half, index, at::dtype(type).device(device_)),
                     device_.is_cuda() ? Mark() : mark);
}

at::Tensor& Binding::gradient_of(std::size_t index) {
  at::Tensor& gradient = parameters_[index].gradient;
  if (!gradient.defined()) gradient = view(Arena::gradients, index);
  return gradient;
}

std::int64_t Binding::count_versions() const {
  std::int64_t count = 0;
  for (const Parameter& parameter : parameters_) count += parameter.tensor._version();
  return count;
}

void Binding::follow_plan() {
  for (std::size_t index = 0; index < size(); ++index) {
    // A new plan multiplies out the factors that were left.
    parameters_[index].place->factored &= !strategy_->gradients().is_in_arena(index);
    if (strategy_->split_layers().is_split(index) || strategy_->parts().pipeline->is_staged(index))
      parameters_[index].place->lasting = strategy_;
  }
}

Binding::~Binding() {
  for (std::size_t index = 0; index < size(); ++index) unhook(index);
}

std::size_t Binding::index_of(const at::Tensor& parameter) const {
  const auto found =
      std::ranges::find_if(parameters_, [&](const Parameter& own) { return own.tensor.is_same(parameter); });
  if (found == parameters_.end()) fail("a parameter group holds a tensor that is not a parameter of the model");
  return found - parameters_.begin();
}

std::vector<Tensor> Binding::state() const { return describe_all(named_); }

void Binding::hook(std::size_t index) {
  Parameter& parameter = parameters_[index];
  parameter.accumulator = ::torch::autograd::impl::grad_accumulator(parameter.tensor);
  const auto on_ready = [this, index](bool known_finite, bool from_elsewhere) {
    strategy_->use_stream(current_stream(device_));
    if (from_elsewhere) strategy_->whole_layers().note_other_use(index);
    if (take_gradient(index)) strategy_->gradients().ready(index, known_finite);
  };
  parameter.hook = parameter.accumulator->add_post_hook(std::make_unique<ArenaHook>(gradient_of(index), on_ready));
}

void Binding::unhook(std::size_t index) {
  Parameter& parameter = parameters_[index];
  if (parameter.accumulator) parameter.accumulator->del_post_hook(parameter.hook);
  parameter.accumulator.reset();
}

bool Binding::take_gradient(std::size_t index) {
  Parameter& parameter = parameters_[index];
  at::Tensor& gradient = parameter.tensor.mutable_grad();
  if (!gradient.defined()) return false;
  if (!gradient.is_same(gradient_of(index))) {
    const at::NoGradGuard no_grad;
    const Passing passing;
    if (strategy_->gradients().has_factors(index)) strategy_->gradients().changed(index);
    parameter.place->factored = false;
    gradient = gradient.is_sparse() ? parameter.gradient.zero_().add_(gradient) : parameter.gradient.copy_(gradient);
  }
  return std::exchange(parameter.gradient_version, gradient._version()) != gradient._version() &&
         !parameter.place->factored;
}

void Binding::notice_changes() {
  strategy_->use_stream(current_stream(device_));
  for (std::size_t index = 0; index < size(); ++index) {
    Parameter& parameter = parameters_[index];
    if (parameter.tensor.data_ptr() != parameter.weights.data_ptr()) {  // As after torch::load.
      const Tensor& was = strategy_->arena().parameter(index);
      if (const Tensor now = describe(was.name, parameter.tensor); now.type() != was.type()) {
        fail(was.name, " was ", was.type(), " at distribute() and is now ", now.type());
      }
      parameter.tensor.set_data(parameter.weights.copy_(parameter.tensor.detach()));
    }
    if (!parameter.accumulator && parameter.tensor.requires_grad()) hook(index);
    if (!parameter.tensor.grad().defined()) {
      strategy_->gradients().dropped(index);
    } else if (take_gradient(index) || !strategy_->gradients().exists(index)) {
      strategy_->gradients().changed(index);
    }
  }
  if (Habits* const habits = strategy_->parts().habits) habits->touched_weights |= count_versions() != versions_;
  buffer_places_.clear();
  for (const at::Tensor& buffer : buffers_) {
    buffer_places_.emplace_back(static_cast<std::byte*>(buffer.data_ptr()), buffer.nbytes());
  }
  strategy_->move_buffers(buffer_places_);
}

void Binding::show_gradients() {
  for (std::size_t index = 0; index < size(); ++index) {
    const Parameter& parameter = parameters_[index];
    parameter.tensor.mutable_grad() = strategy_->gradients().exists(index) ? gradient_of(index) : at::Tensor();
    parameter.place->factored = strategy_->gradients().exists(index) && !strategy_->gradients().is_in_arena(index);
  }
}

void Binding::clear_gradients() {
  for (std::size_t index = 0; index < size(); ++index) strategy_->gradients().dropped(index);
  show_gradients();
}

void Binding::mark_updated(bool split_alone) {
  follow_plan();
  for (const Parameter& parameter : parameters_) {
    if (!split_alone || parameter.place->lasting) ::torch::autograd::impl::bump_version(parameter.tensor);
  }
  versions_ = count_versions();
}

}  // namespace covey::torch
