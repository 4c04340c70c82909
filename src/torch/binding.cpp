#include "torch/binding.h"

#include <torch/nn/modules/batchnorm.h>

#include <set>

#include "base/text.h"

namespace covey::torch {
namespace {

namespace nn = ::torch::nn;
using Named = std::vector<std::pair<std::string, at::Tensor>>;

DType core_dtype(const std::string& name, const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat: return DType::float32;
    case at::kDouble: return DType::float64;
    case at::kHalf: return DType::float16;
    case at::kBFloat16: return DType::bfloat16;
    case at::kChar: return DType::int8;
    case at::kShort: return DType::int16;
    case at::kInt: return DType::int32;
    case at::kLong: return DType::int64;
    case at::kByte:
    case at::kBool: return DType::uint8;
    default: fail(name, " has type ", tensor.scalar_type(), ", which Covey does not support");
  }
}

Tensor describe(const std::string& name, const at::Tensor& tensor) {
  if (!tensor.is_cpu()) fail(name, " is on ", tensor.device(), "; only models on the CPU are supported");
  if (tensor.layout() != at::kStrided || !tensor.is_non_overlapping_and_dense()) {
    fail(name, " is sparse, expanded or a slice with gaps; make it contiguous");
  }
  return {.name = name,
          .dtype = core_dtype(name, tensor),
          .shape = tensor.sizes().vec(),
          .strides = tensor.is_contiguous() ? std::vector<std::int64_t>() : tensor.strides().vec(),
          .data = static_cast<std::byte*>(tensor.data_ptr())};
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
  std::map<const void*, std::string> memory;
  std::erase_if(named, [&](const auto& entry) { return !seen.insert(entry.second.unsafeGetTensorImpl()).second; });
  for (const auto& [name, tensor] : named) {
    if (!tensor.is_cpu() || tensor.layout() != at::kStrided || tensor.numel() == 0) continue;
    if (const auto [first, fresh] = memory.emplace(tensor.data_ptr(), name); !fresh) {
      fail(first->second, " and ", name,
           " are two tensors over the same memory; tie them by registering one tensor twice");
    }
  }
  return named;
}

// The view keeps the memory alive, so the model outlives its optimizer.
at::Tensor view_of(const std::shared_ptr<net::Memory>& memory, std::byte* data, const at::Tensor& like) {
  return at::from_blob(data, like.sizes(), like.strides(), [memory](void*) {}, at::TensorOptions(like.dtype()));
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

std::vector<Tensor> named_state(const nn::Module& model) { return describe_all(all_named(model)); }

Binding::Binding(const Group& group, nn::Module& model, const TrainingOptions& options) : named_(all_named(model)) {
  const Named parameters = distinct(model.named_parameters().pairs());
  const Named buffers = distinct(model.named_buffers().pairs());
  const Named markers = batch_norm_markers(model);
  const bool synchronise = options.sync_batch_norm && group.size() > 1;
  for (const auto& [name, marker] : markers) {
    if (synchronise && !marker.defined()) fail(name, " cannot be synchronised: it has no weight and no running mean");
  }
  strategy_ = make_strategy(group,
                            {.parameters = describe_all(parameters),
                             .buffers = describe_all(buffers),
                             .has_local_batch_norm = !markers.empty() && !synchronise},
                            options);

  const Arena& arena = strategy_->arena();
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const at::Tensor& tensor = parameters[index].second;
    parameters_.push_back(
        {.tensor = tensor,
         .weights = intercepted(view_of(arena.memory(Arena::weights), arena.parameter(index).data, tensor)),
         .gradient = view_of(arena.memory(Arena::gradients), arena.gradient(index), tensor)});
    tensor.set_data(parameters_.back().weights);
  }
  for (const auto& buffer : buffers) buffers_.push_back(buffer.second);
  if (synchronise) {
    const auto pass_weight = [strategy = strategy_] { return strategy->pass_weight(); };
    batch_norm_ = std::make_shared<SynchronisedBatchNorm>(SynchronisedBatchNorm{group, pass_weight});
    for (const auto& marker : markers) synchronise_batch_norm(marker.second, batch_norm_);
  }
  notice_changes();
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
  const auto on_ready = [this, index](bool known_finite) {
    if (take_gradient(index)) strategy_->gradient_ready(index, known_finite);
  };
  const DType dtype = strategy_->arena().parameter(index).dtype;
  parameter.hook =
      parameter.accumulator->add_post_hook(std::make_unique<ArenaHook>(parameter.gradient, dtype, on_ready));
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
  if (!gradient.is_same(parameter.gradient)) {
    const at::NoGradGuard no_grad;
    gradient = gradient.is_sparse() ? parameter.gradient.zero_().add_(gradient) : parameter.gradient.copy_(gradient);
  }
  return std::exchange(parameter.gradient_version, gradient._version()) != gradient._version();
}

void Binding::notice_changes() {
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
      strategy_->gradient_dropped(index);
    } else if (take_gradient(index) || !strategy_->has_gradient(index)) {
      strategy_->gradient_changed(index);
    }
  }
  buffer_places_.clear();
  for (const at::Tensor& buffer : buffers_) {
    buffer_places_.emplace_back(static_cast<std::byte*>(buffer.data_ptr()), buffer.nbytes());
  }
  strategy_->move_buffers(buffer_places_);
}

void Binding::show_gradients() {
  for (std::size_t index = 0; index < size(); ++index) {
    const Parameter& parameter = parameters_[index];
    parameter.tensor.mutable_grad() = strategy_->has_gradient(index) ? parameter.gradient : at::Tensor();
  }
}

void Binding::clear_gradients() {
  for (std::size_t index = 0; index < size(); ++index) strategy_->gradient_dropped(index);
  show_gradients();
}

void Binding::mark_updated() {
  for (const Parameter& parameter : parameters_) ::torch::autograd::impl::bump_version(parameter.tensor);
}

}  // namespace covey::torch
