// Each rank trains a model on the device that its argument names, and beside it one plain LibTorch copy on the CPU.
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/optim/sgd.h>

#include <iostream>

#include "covey/torch.h"

namespace nn = torch::nn;

namespace {

nn::Sequential make_model() {
  at::manual_seed(0);
  nn::Sequential model(nn::Linear(6, 300), nn::BatchNorm1d(300), nn::Tanh(), nn::Linear(300, 3));
  model->to(at::kDouble);
  model->parameters().front().set_requires_grad(false);
  return model;
}

void expect_alike(const nn::Module& actual, const nn::Module& expected) {
  for (const auto& pair :
       {std::pair(actual.parameters(), expected.parameters()), std::pair(actual.buffers(), expected.buffers())}) {
    for (std::size_t index = 0; index < pair.first.size(); ++index)
      TORCH_CHECK(at::allclose(pair.first[index].cpu(), pair.second[index], 0, 1e-9), "tensor ", index, " differs");
  }
}

}  // namespace

int main(int /*argc*/, char** argv) try {
  const covey::Group group = covey::init();
  const at::Device device(argv[2 + group.rank()]);
  const std::string folder = argv[1];
  nn::Sequential model = make_model();
  nn::Sequential expected = make_model();
  model->to(device);
  auto optimizer =
      covey::torch::distribute(group, *model, covey::SGD{.lr = 0.1, .momentum = 0.9}, {.sync_batch_norm = true});
  torch::optim::SGD theirs(expected->parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
  const at::Tensor inputs = at::randn({96, 6}, at::kDouble);
  const at::Tensor labels = at::randint(3, {96}, at::kLong);
  covey::torch::Loader loader(optimizer, inputs.to(device), labels.to(device),
                              {.batch_size = 16, .shares = std::vector<double>(group.size(), 1)});
  for (std::int64_t first = 0; auto& [x, y] : loader) {
    at::cross_entropy_loss(model->forward(x), y).backward();
    at::cross_entropy_loss(expected->forward(inputs.narrow(0, first, 16)), labels.narrow(0, first, 16)).backward();
    first += 16;
    optimizer.step();
    optimizer.zero_grad();
    theirs.step();
    theirs.zero_grad();
    for (const nn::Sequential& each : {model, expected}) each->parameters().front().set_requires_grad(first >= 48);
  }
  expect_alike(*model, *expected);
  optimizer.save(folder);
  nn::Sequential loaded = make_model();
  loaded->to(device);
  covey::torch::load_weights(group, *loaded, folder);
  expect_alike(*loaded, *expected);
  std::cout << "the weights agree\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
