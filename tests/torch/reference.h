#pragma once

#include <gmock/gmock.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim.h>

#include "covey/torch.h"

/// Every rank of a real job runs these tests. Beside its part of the job, each trains a *reference*: the same model on
/// the whole batch with LibTorch's own optimizer.
namespace reference {

namespace nn = torch::nn;
using torch::Tensor;

inline const covey::Group& group() {
  static const covey::Group joined = covey::init();
  return joined;
}
inline int rank() { return group().rank(); }
inline int size() { return group().size(); }

struct Net : nn::Module {
  explicit Net(bool batch_norm = false) {
    if (batch_norm) norm = register_module("norm", nn::BatchNorm2d(3));
  }

  Tensor forward(const Tensor& images) {
    const Tensor features = conv(images);
    return last(wide((norm ? norm(features) : features).tanh().flatten(1)).tanh());
  }
  Tensor loss(const Tensor& images, const Tensor& labels) { return at::cross_entropy_loss(forward(images), labels); }

  nn::Conv2d conv = register_module("conv", nn::Conv2d(nn::Conv2dOptions(2, 3, 3).bias(false)));
  nn::BatchNorm2d norm = nullptr;
  nn::Linear wide = register_module("wide", nn::Linear(48, 301));
  nn::Linear last = register_module("last", nn::Linear(301, 5));
};

/// With the same weights whenever the seed is the same.
template <class Model, class... Arguments>
std::shared_ptr<Model> make(int seed, Arguments... arguments) {
  torch::manual_seed(seed);
  return std::make_shared<Model>(arguments...);
}

struct Batch {
  Tensor x;
  Tensor y;

  [[nodiscard]] Batch rows(std::int64_t first, std::int64_t end) const {
    return {x.slice(0, first, end), y.slice(0, first, end)};
  }
  [[nodiscard]] Batch own() const { return rows(count() * rank() / size(), count() * (rank() + 1) / size()); }
  [[nodiscard]] std::int64_t count() const { return x.size(0); }
};

inline Batch batch(int seed, std::int64_t rows) {
  torch::manual_seed(1000 + seed);
  return {torch::randn({rows, 2, 6, 6}), torch::randint(5, {rows})};
}

template <class Optimizer>
void step(Optimizer& optimizer) {
  optimizer.step();
  optimizer.zero_grad();
}

inline void backward(Net& model, covey::torch::Optimizer& optimizer, const Batch& own, double factor = 1) {
  optimizer.set_samples(static_cast<double>(own.count()));
  (model.loss(own.x, own.y) * factor).backward();
}

/// Close to the reference, and the same bits as on rank 0.
inline void expect_like(const nn::Module& model, const nn::Module& expected, double tolerance = 2e-5) {
  auto ours = model.named_parameters();
  auto theirs = expected.named_parameters();
  ours.update(model.named_buffers());
  theirs.update(expected.named_buffers());
  for (const auto& item : ours) {
    const Tensor own = item.value().detach().to(torch::kDouble).contiguous();
    EXPECT_LE((own - theirs[item.key()]).abs().max().item<double>(), tolerance) << item.key();
    const Tensor first = own.clone();
    group().broadcast(std::span(first.data_ptr<double>(), first.numel()));
    EXPECT_TRUE(own.equal(first)) << item.key();
  }
}

}  // namespace reference
