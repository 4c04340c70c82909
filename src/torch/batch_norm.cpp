#include "layers/batch_norm.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <map>
#include <mutex>
#include <numeric>

#include "torch/operators.h"

namespace covey::torch {

using at::Tensor;

namespace {

namespace autograd = ::torch::autograd;

std::span<double> doubles(const Tensor& tensor) {
  return {tensor.data_ptr<double>(), static_cast<std::size_t>(tensor.numel())};
}

// Shapes one value for each channel so that it broadcasts over `input`.
Tensor per_channel(const Tensor& values, const Tensor& input) {
  std::vector<std::int64_t> shape(input.dim(), 1);
  shape[1] = -1;
  return values.to(input.device(), input.scalar_type()).view(shape);
}

std::vector<std::int64_t> all_but_channels(const Tensor& input) {
  std::vector<std::int64_t> dimensions(input.dim() - 1);
  std::iota(dimensions.begin() + 1, dimensions.end(), 2);
  return dimensions;
}

struct Moments : ::torch::CustomClassHolder {
  std::shared_ptr<SynchronisedBatchNorm> with;
  Tensor mean;  // The mean and the variance are in float64, on the CPU.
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
    const Tensor sums = at::stack({output.sum(dimensions), (output * x).sum(dimensions)}).to(at::kCPU, at::kDouble);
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
  static BatchNormRegistry registry;  // The process has one, like the dispatcher that consults it.
  return registry;
}

}  // namespace

Tensor normalise_batch(const Tensor& given, const OptionalTensor& weight, const OptionalTensor& bias,
                       const OptionalTensor& running_mean, const OptionalTensor& running_var, bool training,
                       double momentum, double eps, bool cudnn) {
  Tensor input = made_whole(given);
  const Passing passing;
  const auto moments = c10::make_intrusive<Moments>();
  if (training) moments->with = batch_norms().find(weight && weight->defined() ? weight : running_mean);
  if (!moments->with)
    return at::batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn);
  // As in PyTorch's own kernels, moments and sums are in float32: in half precision they would overflow or round away.
  const at::ScalarType given_type = input.scalar_type();
  input = input.to(at::promote_types(given_type, at::kFloat));
  {
    const at::NoGradGuard no_grad;
    const std::int64_t channels = input.size(1);
    const std::int64_t count = input.numel() / channels;
    Tensor mean = at::zeros({channels});
    Tensor variance = at::zeros({channels});
    if (count > 0) std::tie(mean, variance) = at::batch_norm_update_stats(input, {}, {}, 0);
    moments->mean = mean.to(at::kCPU, at::kDouble);
    moments->variance = variance.to(at::kCPU, at::kDouble);
    moments->eps = eps;
    moments->count = batch_norm::merge_moments(moments->with->group, static_cast<double>(count), doubles(moments->mean),
                                               doubles(moments->variance));
    if (running_mean && running_mean->defined() && running_var) {
      const Tensor unbiased = moments->variance * (moments->count / (moments->count - 1));
      running_mean->lerp_(moments->mean.to(input.device(), running_mean->scalar_type()), momentum);
      running_var->lerp_(unbiased.to(input.device(), running_var->scalar_type()), momentum);
    }
  }
  Tensor output = Normalise::apply(input, moments);
  if (weight && weight->defined()) output = output * per_channel(*weight, input);
  if (bias && bias->defined()) output = output + per_channel(*bias, input);
  return output.to(given_type);
}

void synchronise_batch_norm(const Tensor& marker, const std::shared_ptr<SynchronisedBatchNorm>& with) {
  if (!marker.key_set().has(kKey)) marker.set_data(intercepted(marker, {}));
  batch_norms().add(marker, with);
}

}  // namespace covey::torch
