#include "torch/intercept.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <map>
#include <mutex>
#include <numeric>

#include "strategy/batch_norm.h"
#include "strategy/linear.h"

namespace covey::torch {
namespace {

namespace autograd = ::torch::autograd;
using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// The one key above autograd that LibTorch leaves unclaimed.
constexpr auto kKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

struct Passing : c10::impl::ExcludeDispatchKeyGuard {
  Passing() : ExcludeDispatchKeyGuard(kKey) {}
};

ArenaHook* arena_hook(autograd::Node& accumulator) {
  for (const auto& hook : accumulator.post_hooks()) {
    if (auto* found = dynamic_cast<ArenaHook*>(hook.get())) return found;
  }
  return nullptr;
}

// Whether this is a plain backward(), and nobody else wants to see the weight's gradient on its way.
bool may_write_in_place(const Tensor& weight, autograd::Node& accumulator) {
  const auto* wanted = autograd::get_current_graph_task_exec_info();
  return !at::GradMode::is_enabled() && (wanted == nullptr || wanted->empty()) && accumulator.pre_hooks().empty() &&
         autograd::impl::hooks(weight).empty() && (!weight.grad().defined() || !weight.grad().is_sparse());
}

Tensor write_product(ArenaHook& hook, const Tensor& output, const Tensor& input) {
  const auto rows = static_cast<std::int64_t>(linear::rows_per_block(input.size(1) * input.itemsize()));
  for (std::int64_t first = 0; first < hook.slot.size(0); first += rows) {
    Tensor block = hook.slot.slice(0, first, first + rows);
    at::mm_out(block, output.slice(1, first, first + rows).t(), input);
  }
  const auto view = [&](const Tensor& tensor) { return Buffer(tensor.data_ptr(), tensor.numel(), hook.dtype); };
  if (linear::product_is_finite(view(output), view(input), hook.slot.numel())) hook.finite_at = hook.slot._version();
  return hook.slot;
}

// Autograd would allocate the weight's gradient, and we would then copy it: on wide layers that costs as much as the
// whole update.
struct Linear : autograd::Function<Linear> {
  static Tensor forward(autograd::AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias) {
    context->save_for_backward({input, weight});
    context->saved_data["has_bias"] = bias.has_value();
    return bias ? at::addmm(*bias, input, weight.t()) : at::mm(input, weight.t());
  }

  static autograd::variable_list backward(autograd::AutogradContext* context, autograd::variable_list outputs) {
    const Passing passing;
    const auto saved = context->get_saved_variables();
    const Tensor& input = saved[0];
    const Tensor& weight = saved[1];
    const Tensor& output = outputs[0];
    autograd::variable_list gradients(3);
    if (context->needs_input_grad(1)) {
      const auto accumulator = autograd::impl::try_get_grad_accumulator(weight);
      ArenaHook* hook = accumulator ? arena_hook(*accumulator) : nullptr;
      if (hook == nullptr || !may_write_in_place(weight, *accumulator)) {
        gradients[1] = output.t().mm(input);
      } else if (weight.grad().defined()) {
        weight.grad().addmm_(output.t(), input);
      } else {
        weight.mutable_grad() = write_product(*hook, output.contiguous(), input.contiguous());
      }
    }
    if (context->needs_input_grad(0)) gradients[0] = output.mm(weight);
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) gradients[2] = output.sum(0);
    return gradients;
  }
};

// The parameter, if `matrix` is parameter.t() and the product is an ordinary one.
OptionalTensor transposed_parameter(const Tensor& input, const Tensor& matrix) {
  if (!at::GradMode::is_enabled() || at::autocast::is_autocast_enabled(at::kCPU) || input.layout() != at::kStrided ||
      matrix.dim() != 2 || !matrix.grad_fn() || matrix.grad_fn()->name() != "TBackward0") {
    return std::nullopt;
  }
  auto* accumulator = dynamic_cast<autograd::AccumulateGrad*>(matrix.grad_fn()->next_edge(0).function.get());
  if (accumulator == nullptr || arena_hook(*accumulator) == nullptr) return std::nullopt;
  return accumulator->variable;
}

Tensor add_product(const Tensor& bias, const Tensor& input, const Tensor& matrix, const at::Scalar& beta,
                   const at::Scalar& alpha) {
  const Passing passing;
  const auto weight = transposed_parameter(input, matrix);
  const bool plain = weight && beta.equal(1) && alpha.equal(1) && bias.dim() == 1 && bias.size(0) == matrix.size(1);
  return plain ? Linear::apply(input, *weight, OptionalTensor(bias)) : at::addmm(bias, input, matrix, beta, alpha);
}

Tensor product(const Tensor& input, const Tensor& matrix) {
  const Passing passing;
  const auto weight = transposed_parameter(input, matrix);
  return weight ? Linear::apply(input, *weight, OptionalTensor()) : at::mm(input, matrix);
}

std::span<double> doubles(const Tensor& tensor) {
  return {tensor.data_ptr<double>(), static_cast<std::size_t>(tensor.numel())};
}

// Per channel, shaped to broadcast over `input`.
Tensor per_channel(const Tensor& values, const Tensor& input) {
  std::vector<std::int64_t> shape(input.dim(), 1);
  shape[1] = -1;
  return values.to(input.scalar_type()).view(shape);
}

std::vector<std::int64_t> all_but_channels(const Tensor& input) {
  std::vector<std::int64_t> dimensions(input.dim() - 1);
  std::iota(dimensions.begin() + 1, dimensions.end(), 2);
  return dimensions;
}

struct Moments : ::torch::CustomClassHolder {
  std::shared_ptr<SynchronisedBatchNorm> with;
  Tensor mean;  // In float64, like the variance.
  Tensor variance;
  double count = 0;
  double eps = 0;
};

// (input - mean) / deviation, where the gradient also flows through the moments of all workers.
struct Normalise : autograd::Function<Normalise> {
  static Tensor forward(autograd::AutogradContext* context, const Tensor& input,
                        const c10::intrusive_ptr<Moments>& moments) {
    context->saved_data["moments"] = c10::IValue::make_capsule(moments);
    context->save_for_backward({input});
    return normalised(input, *moments);
  }

  static autograd::variable_list backward(autograd::AutogradContext* context, autograd::variable_list outputs) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "Covey's synchronised batch norm has no second derivative");
    const auto capsule = context->saved_data["moments"].toCapsule();
    const auto& moments = static_cast<const Moments&>(*capsule);
    const Tensor& output = outputs[0];
    const Tensor x = normalised(context->get_saved_variables()[0], moments);
    const auto dimensions = all_but_channels(x);
    const Tensor sums = at::stack({output.sum(dimensions), (output * x).sum(dimensions)}).to(at::kDouble);
    batch_norm::merge_gradient_sums(moments.with->group, moments.with->pass_weight(), moments.count, doubles(sums));
    const Tensor centred = (output - per_channel(sums[0], x)).addcmul_(x, per_channel(sums[1], x), -1);
    return {centred.mul_(per_channel((moments.variance + moments.eps).rsqrt(), x)), Tensor()};
  }

  static Tensor normalised(const Tensor& input, const Moments& moments) {
    return (input - per_channel(moments.mean, input))
        .mul_(per_channel((moments.variance + moments.eps).rsqrt(), input));
  }
};

class BatchNormRegistry {
 public:
  void add(const Tensor& marker, const std::shared_ptr<SynchronisedBatchNorm>& with) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(layers_, [](const auto& entry) { return entry.second.expired(); });
    layers_[marker.unsafeGetTensorImpl()] = with;
  }

  std::shared_ptr<SynchronisedBatchNorm> find(const OptionalTensor& marker) {
    const std::scoped_lock lock(mutex_);
    const auto found = marker ? layers_.find(marker->unsafeGetTensorImpl()) : layers_.end();
    return found == layers_.end() ? nullptr : found->second.lock();
  }

 private:
  std::mutex mutex_;
  std::map<const c10::TensorImpl*, std::weak_ptr<SynchronisedBatchNorm>> layers_;
};

BatchNormRegistry& batch_norms() {
  static BatchNormRegistry registry;  // One for the process, like the dispatcher that consults it.
  return registry;
}

Tensor normalise_batch(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                       const OptionalTensor& running_mean, const OptionalTensor& running_var, bool training,
                       double momentum, double eps, bool cudnn) {
  const Passing passing;
  const auto moments = c10::make_intrusive<Moments>();
  if (training) moments->with = batch_norms().find(weight && weight->defined() ? weight : running_mean);
  if (!moments->with)
    return at::batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn);
  {
    const at::NoGradGuard no_grad;
    const std::int64_t channels = input.size(1);
    const std::int64_t count = input.numel() / channels;
    Tensor mean = at::zeros({channels});
    Tensor variance = at::zeros({channels});
    if (count > 0) std::tie(mean, variance) = at::batch_norm_update_stats(input, {}, {}, 0);
    moments->mean = mean.to(at::kDouble);
    moments->variance = variance.to(at::kDouble);
    moments->eps = eps;
    moments->count = batch_norm::merge_moments(moments->with->group, static_cast<double>(count), doubles(moments->mean),
                                               doubles(moments->variance));
    if (running_mean && running_mean->defined() && running_var) {
      const Tensor unbiased = moments->variance * (moments->count / (moments->count - 1));
      running_mean->lerp_(moments->mean.to(running_mean->scalar_type()), momentum);
      running_var->lerp_(unbiased.to(running_var->scalar_type()), momentum);
    }
  }
  Tensor output = Normalise::apply(input, moments);
  if (weight && weight->defined()) output = output * per_channel(*weight, input);
  return bias && bias->defined() ? output + per_channel(*bias, input) : output;
}

struct Registration {
  Registration() {
    everything.fallback(::torch::CppFunction::makeFallthrough());
    operators.impl("addmm", TORCH_FN(add_product))
        .impl("mm", TORCH_FN(product))
        .impl("batch_norm", TORCH_FN(normalise_batch));
  }

  ::torch::Library everything{::torch::Library::IMPL, "_", kKey, __FILE__, __LINE__};
  ::torch::Library operators{::torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__};
};

}  // namespace

Tensor intercepted(const Tensor& tensor) {
  static const Registration registration;
  auto impl =
      c10::make_intrusive<c10::TensorImpl>(c10::Storage(tensor.storage()), tensor.key_set().add(kKey), tensor.dtype());
  impl->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return Tensor(std::move(impl));
}

void synchronise_batch_norm(const Tensor& marker, const std::shared_ptr<SynchronisedBatchNorm>& with) {
  marker.set_data(intercepted(marker));
  batch_norms().add(marker, with);
}

}  // namespace covey::torch
