// Trains a small classifier on any number of workers, and resumes if it finds its checkpoint: covey run -n 2 -- ./train
#include <covey/torch.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

int main() try {
  const auto group = covey::init();
  torch::manual_seed(0);
  const auto inputs = torch::randn({2048, 16});
  const auto labels = inputs.slice(1, 0, 4).argmax(1);
  torch::nn::Sequential model(torch::nn::Linear(16, 64), torch::nn::ReLU(), torch::nn::Linear(64, 4));

  auto optimizer = covey::torch::distribute(group, *model, covey::AdamW{.lr = 1e-2});
  covey::torch::Loader loader(optimizer, inputs, labels, {.batch_size = 128, .shuffle = true});
  optimizer.resume("checkpoint");
  optimizer.save_on_sigterm("checkpoint");
  while (loader.epoch() < 5) {
    double mean_loss = 0;
    for (auto& [x, y] : loader) {
      const auto loss = torch::cross_entropy_loss(model->forward(x), y);
      loss.backward();
      mean_loss = optimizer.step(loss.item<double>()).loss;
      optimizer.zero_grad();
    }
    if (group.rank() == 0) std::cout << "epoch " << loader.epoch() << ", loss " << mean_loss << "\n";
    optimizer.save("checkpoint");
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
