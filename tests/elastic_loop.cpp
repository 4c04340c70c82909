// An ordinary LibTorch loop, for the tests of elastic training: elastic_loop EPOCHS FOLDER [SLOW]
//
// It saves to FOLDER after each epoch. While the file SLOW exists, it crawls. With PIPELINED=1, it is a pipeline.
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include <iostream>
#include <thread>

#include "base/environment.h"
#include "base/text.h"
#include "covey/torch.h"

int main(int argc, char** argv) try {
  constexpr std::int64_t kSamples = 100;
  namespace nn = torch::nn;
  const std::vector<std::string> words(argv + 1, argv + argc);
  const auto group = covey::init();
  torch::manual_seed(0);
  const auto inputs = torch::randn({kSamples, 6}, torch::kDouble);
  const auto labels = inputs.slice(1, 0, 3).argmax(1);
  nn::Sequential model(nn::Linear(nn::LinearOptions(6, 300).bias(false)),
                       nn::Unflatten(1, std::vector<std::int64_t>{150, 2}), nn::BatchNorm1d(150), nn::Flatten(),
                       nn::Tanh(), nn::Linear(300, 300), nn::Tanh(), nn::Linear(300, 3));
  const bool is_pipelined = covey::get_variable("PIPELINED") == "1";
  if (is_pipelined) {  // A batch norm would keep the model whole.
    model = nn::Sequential(nn::Linear(6, 200), nn::Tanh());
    for (int block = 0; block < 4; ++block) model->extend(*nn::Sequential(nn::Linear(200, 200), nn::Tanh()));
    model->push_back(nn::Linear(200, 3));
  }
  model->to(torch::kDouble);
  auto optimizer = covey::torch::distribute(
      group, *model, covey::SGD{.lr = 2e-3, .momentum = 0.9, .weight_decay = 1e-2},
      {.strategy = is_pipelined ? "pipeline" : "auto", .clip_norm = 2, .sync_batch_norm = !is_pipelined});
  optimizer.set_schedule([](std::int64_t step) { return 1 / (1 + static_cast<double>(step) / 50); });
  covey::torch::Loader loader(optimizer, inputs, torch::arange(kSamples), {.batch_size = 12, .shuffle = true});
  // Each pass through the loop's body counts, and so one that is redone must be taken back.
  std::int64_t passes = std::stoll(optimizer.resume(words.at(1)).value_or("0"));
  optimizer.track([&] { return covey::cat(passes); }, [&](const std::string& saved) { passes = std::stoll(saved); });
  while (loader.epoch() < std::stoll(words.at(0))) {
    for (auto& [x, rows] : loader) {
      const auto loss = [](const torch::Tensor& scores, const torch::Tensor& wanted) {
        return wanted.numel() == 0 ? scores.sum() : torch::cross_entropy_loss(scores, wanted);
      };
      if (is_pipelined) {
        optimizer.forward_backward(model, loss, x, labels.index_select(0, rows));
      } else {
        loss(model->forward(x), labels.index_select(0, rows)).backward();
      }
      const bool committed = optimizer.step().committed;
      optimizer.zero_grad();
      ++passes;
      if (committed) {
        std::cout << covey::cat("step ", optimizer.steps(), " of ", group.size(), " rows ",
                                covey::join(std::span(rows.data_ptr<std::int64_t>(), rows.numel()), " "), "\n")
                  << std::flush;
      }
      if (words.size() > 2 && std::filesystem::exists(words[2]))
        std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
    optimizer.save(words.at(1), covey::cat(passes));
  }
  std::cout << covey::cat("done after ", passes, " passes\n");
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
