#include "trainer/learner.h"

#include <ATen/Context.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include "base/text.h"
#include "covey/torch.h"
#include "gpu/choice.h"
#include "net/address.h"

namespace covey::trainer {
namespace {

namespace nn = ::torch::nn;
using at::Tensor;
using Kind = Layer::Kind;

// Its children are named by position, as nn.Sequential's are, so that PyTorch can load the weights.
class Stack : public nn::Module {
 public:
  explicit Stack(const std::vector<Layer>& layers) {
    for (const Layer& layer : layers) {
      const std::string name = std::to_string(chain.links.size());
      const auto forward = [step = build(layer, name), axes = std::ssize(layer.input)](const Tensor& x) {
        return step(x.dim() == axes ? x.unsqueeze(1) : x);
      };
      const auto children = named_children();
      chain.links.push_back(
          {name, forward, children.contains(name) ? children[name]->parameters() : std::vector<Tensor>()});
    }
  }

  Tensor forward(Tensor x) const {
    for (const torch::Chain::Link& link : chain.links) x = link.forward(x);
    return x;
  }

  torch::Chain chain;

 private:
  using Step = std::function<Tensor(const Tensor&)>;

  template <class Holder>
  Step add(const std::string& name, const Holder& module) {
    return [own = register_module(name, module)](const Tensor& x) { return own->forward(x); };
  }

  Step build(const Layer& layer, const std::string& name) {
    const std::int64_t channels = layer.input[0];
    switch (layer.kind) {
      case Kind::linear: return add(name, nn::Linear(nn::LinearOptions(channels, layer.width).bias(layer.bias)));
      case Kind::conv: {
        const auto options = nn::Conv2dOptions(channels, layer.width, layer.kernel);
        nn::Conv2d conv(nn::Conv2dOptions(options).stride(layer.stride).padding(layer.padding).bias(layer.bias));
        // Convolution and pooling are much faster on a CPU with the channels last, and the weight's order decides.
        conv->weight.set_data(conv->weight.detach().to(at::MemoryFormat::ChannelsLast));
        return add(name, conv);
      }
      case Kind::max_pool:
        return [layer](const Tensor& x) { return at::max_pool2d(x, layer.kernel, layer.stride, layer.padding); };
      case Kind::avg_pool:
        return [layer](const Tensor& x) { return at::avg_pool2d(x, layer.kernel, layer.stride, layer.padding); };
      case Kind::global_avg_pool: return [](const Tensor& x) { return x.dim() == 4 ? x.mean({2, 3}) : x.mean(1); };
      case Kind::batch_norm:
        if (layer.input.size() > 1) return add(name, nn::BatchNorm2d(channels));
        // Its own forward() refuses a share of one row, even where the statistics are over all workers.
        return [own = register_module(name, nn::BatchNorm1d(channels))](const Tensor& x) {
          if (own->is_training()) own->num_batches_tracked += 1;
          return at::batch_norm(x, own->weight, own->bias, own->running_mean, own->running_var, own->is_training(),
                                own->options.momentum().value_or(0), own->options.eps(), false);
        };
      case Kind::layer_norm: {
        const Shape over = layer.input.size() == 2 ? Shape{layer.input[1]} : layer.input;
        return add(name, nn::LayerNorm(nn::LayerNormOptions(over)));
      }
      case Kind::group_norm: return add(name, nn::GroupNorm(layer.width, channels));
      case Kind::dropout:
        return [this, rate = layer.rate](const Tensor& x) { return at::dropout(x, rate, is_training()); };
      case Kind::embedding:
        return [look_up = add(name, nn::Embedding(layer.vocabulary, layer.width))](const Tensor& x) {
          return look_up(x.to(at::kLong));
        };
      case Kind::flatten: return [](const Tensor& x) { return x.flatten(1); };
      case Kind::residual: {
        const auto block = register_module(name, std::make_shared<nn::Module>());
        return [body = block->register_module("layers", std::make_shared<Stack>(layer.body)),
                shortcut = block->register_module("shortcut", std::make_shared<Stack>(layer.shortcut))](
                   const Tensor& x) { return body->forward(x) + shortcut->forward(x); };
      }
      case Kind::relu: return [](const Tensor& x) { return x.relu(); };
      case Kind::leaky_relu: return [slope = layer.rate](const Tensor& x) { return at::leaky_relu(x, slope); };
      case Kind::gelu: return [](const Tensor& x) { return at::gelu(x); };
      case Kind::silu: return [](const Tensor& x) { return at::silu(x); };
      case Kind::tanh: return [](const Tensor& x) { return x.tanh(); };
      case Kind::sigmoid: break;
    }
    return [](const Tensor& x) { return x.sigmoid(); };
  }
};

void seed_generator(const at::Device& device, std::uint64_t seed) {
  at::Generator(at::globalContext().defaultGenerator(device)).set_current_seed(seed);
}

at::Device device_for(Processor processor) {
  if (processor != Processor::cpu && at::hasCUDA() && at::getNumGPUs() > 0)
    return {at::kCUDA, static_cast<c10::DeviceIndex>(gpu::choose_gpu(static_cast<int>(at::getNumGPUs())))};
  if (processor == Processor::cuda) {
    fail("train.device is cuda, but LibTorch finds no GPU on ", net::host_name(),
         "; it needs a build with CUDA and NVIDIA's driver. With device = \"auto\", workers without one use their CPU");
  }
  return at::kCPU;
}

}  // namespace

struct Learner::Parts {
  [[nodiscard]] Tensor inputs_for(const Samples& samples, std::span<const std::int64_t> indices, bool training) const {
    Shape shape = encoding.shape;
    shape.insert(shape.begin(), std::ssize(indices));
    const Tensor inputs = at::empty(shape);
    encoding.gather_inputs(samples, indices, inputs.data_ptr<float>());
    if (model->is_training() != training) model->train(training);
    return inputs.to(device);
  }

  Task task;
  const Encoding& encoding;
  std::shared_ptr<Stack> model;
  at::Device device;
  std::unique_ptr<torch::Optimizer> optimizer;
  bool lets_covey_place_rows = false;
  bool is_pipelined = false;
};

Learner::Learner(const ModelPlan& plan, const Encoding& encoding, std::uint64_t seed, Processor processor) {
  seed_generator(at::kCPU, seed);
  parts_ =
      std::make_unique<Parts>(Parts{plan.task, encoding, std::make_shared<Stack>(plan.layers), device_for(processor)});
  if (parts_->device.is_cuda()) parts_->model->to(parts_->device);
}

Learner::~Learner() = default;

const Sampler& Learner::distribute(const Group& group, const JobFile& job, std::int64_t samples) {
  parts_->optimizer =
      std::make_unique<torch::Optimizer>(torch::distribute(group, *parts_->model, job.rule, job.training));
  parts_->optimizer->set_schedule(job.schedule);
  parts_->lets_covey_place_rows = !job.variable_batch;
  parts_->is_pipelined = false;
  return parts_->optimizer->use_sampler(samples, job.sampling);
}

std::optional<Share> Learner::next_share() { return parts_->optimizer->next_share(); }

double Learner::backward(const Split& split, std::span<const std::int64_t> positions, double weight,
                         std::uint64_t dropout_seed) {
  std::vector<std::int64_t> indices(positions.size());
  std::ranges::transform(positions, indices.begin(), [&](std::int64_t position) { return split.indices[position]; });
  seed_generator(parts_->device, dropout_seed);
  const Tensor inputs = parts_->inputs_for(*split.samples, indices, true);
  const std::int64_t width = std::ssize(split.targets) / std::max<std::int64_t>(1, split.samples->inputs.samples);
  Tensor targets = at::empty({std::ssize(indices), width});
  float* to = targets.data_ptr<float>();
  for (const std::int64_t index : indices) to = std::copy_n(&split.targets[index * width], width, to);
  targets = targets.to(parts_->device);
  const auto loss_of = [task = parts_->task](const Tensor& outputs, const Tensor& wanted) {
    return task == Task::regression ? at::mse_loss(outputs, wanted)
                                    : at::cross_entropy_loss(outputs, wanted.squeeze(1).to(at::kLong));
  };
  // The planner reviews its choice only for as long as it runs the passes.
  parts_->is_pipelined |= parts_->lets_covey_place_rows && parts_->optimizer->may_pipeline();
  if (parts_->is_pipelined) {
    const auto weighted = [&](const Tensor& outputs, const Tensor& wanted) {
      return loss_of(outputs, wanted) * weight;
    };
    return parts_->optimizer->forward_backward(parts_->model->chain, weighted, inputs, targets) / weight;
  }
  // An empty share still runs both passes: synchronised batch norm needs every worker.
  const Tensor outputs = parts_->model->forward(inputs);
  const Tensor loss = indices.empty() ? outputs.sum() : loss_of(outputs, targets);
  (loss * weight).backward();
  return loss.item<double>();
}

bool Learner::is_pipelined() const { return parts_->is_pipelined; }

StepResult Learner::step(double loss) {
  const StepResult result = parts_->optimizer->step(loss);
  parts_->optimizer->zero_grad();
  return result;
}

void Learner::track(std::function<std::string()> save, std::function<void(const std::string&)> restore) {
  parts_->optimizer->track(std::move(save), std::move(restore));
}

bool Learner::catch_up() {
  if (!parts_->optimizer->catch_up()) return false;
  parts_->is_pipelined = false;  // The workers of a new generation decide afresh, and so alike.
  return true;
}

bool Learner::join() {
  parts_->optimizer->join();
  return parts_->optimizer->was_asked_to_stop();
}

double Learner::epsilon() const { return parts_->optimizer->epsilon(); }

void Learner::log(std::string_view name, double value) { parts_->optimizer->log(name, value); }
Pace Learner::pace() const { return parts_->optimizer->pace(); }

void Learner::step_split_layers() { parts_->optimizer->step_split_layers(); }
PlanSummary Learner::plan(const std::optional<Cluster>& what_if, const PlanChanges& changes) const {
  return parts_->optimizer->plan(what_if, changes);
}

void Learner::leave() {
  parts_->optimizer.reset();
  torch::gather_weights(*parts_->model);
}

std::int64_t Learner::steps() const { return parts_->optimizer->steps(); }
double Learner::learning_rate() const { return parts_->optimizer->learning_rate(); }

std::vector<float> Learner::infer(const Samples& samples, std::span<const std::int64_t> indices) {
  const at::NoGradGuard no_grad;
  const Tensor outputs = parts_->model->forward(parts_->inputs_for(samples, indices, false)).contiguous().cpu();
  return {outputs.data_ptr<float>(), outputs.data_ptr<float>() + outputs.numel()};
}

std::int64_t Learner::parameters() const {
  std::int64_t count = 0;
  for (const Tensor& parameter : parts_->model->parameters()) count += parameter.numel();
  return count;
}

void Learner::save(const std::filesystem::path& folder, const std::string& extra) {
  parts_->optimizer->save(folder, extra);
}
void Learner::load(const std::filesystem::path& folder) { parts_->optimizer->load(folder); }
void Learner::load_weights(const std::filesystem::path& folder) {
  torch::load_weights(init({}), *parts_->model, folder);
}

}  // namespace covey::trainer
