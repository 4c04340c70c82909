// The C++ side of step.py, with the models of workloads.py: bench-step mlp|convnet covey|compute
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/pooling.h>

#include <fstream>
#include <iostream>

#include "base/log.h"
#include "base/time.h"
#include "covey/torch.h"

namespace {

namespace nn = torch::nn;

nn::Sequential make_model(const std::string& name) {
  if (name == "mlp") {
    return nn::Sequential(nn::Flatten(), nn::Linear(784, 2048), nn::ReLU(), nn::Linear(2048, 2048), nn::ReLU(),
                          nn::Linear(2048, 10));
  }
  if (name != "convnet") covey::fail("unknown workload ", name);
  const auto conv = [](int in, int out) { return nn::Conv2d(nn::Conv2dOptions(in, out, 5).padding(2)); };
  return nn::Sequential(conv(1, 32), nn::ReLU(), nn::MaxPool2d(2), conv(32, 64), nn::ReLU(), nn::MaxPool2d(2),
                        nn::Flatten(), nn::Linear(3136, 2048), nn::ReLU(), nn::Linear(2048, 1024), nn::ReLU(),
                        nn::Linear(1024, 10));
}

// As the kernel counts it: a page that n processes map counts 1/n for each.
double proportional_mib() {
  std::ifstream rollup("/proc/self/smaps_rollup");
  double total = 0;
  for (std::string word; rollup >> word;) {
    double kib = 0;
    if ((word == "Pss_Anon:" || word == "Pss_Shmem:") && rollup >> kib) total += kib / 1024;
  }
  return total;
}

void run(const std::string& workload, const std::string& mode) {
  constexpr int kWarmUp = 4;
  constexpr double kSeconds = 3;
  const std::int64_t rows = mode == "memory" ? 1 : 64;  // With one row, activations weigh next to nothing.
  const double memory_before = proportional_mib();
  const covey::Group group = covey::init();
  torch::manual_seed(0);
  nn::Sequential model = make_model(workload);
  std::unique_ptr<covey::torch::Optimizer> optimizer;
  if (mode != "compute")
    optimizer = std::make_unique<covey::torch::Optimizer>(
        covey::torch::distribute(group, *model, covey::AdamW{.lr = 1e-5}, {.strategy = "allreduce"}));
  torch::manual_seed(1 + group.rank());
  std::vector<std::pair<torch::Tensor, torch::Tensor>> batches(16);
  for (auto& batch : batches) batch = {torch::randn({rows, 1, 28, 28}), torch::randint(10, {rows})};

  const auto loss = [&](std::size_t index) {
    return at::cross_entropy_loss(model->forward(batches[index].first), batches[index].second);
  };
  const auto first_loss = loss(0).item<double>();
  std::vector<double> times;
  for (std::array steps = {kWarmUp + 1}; std::ssize(times) < steps[0];) {
    const auto start = covey::Clock::now();
    optimizer ? optimizer->zero_grad() : model->zero_grad();
    loss(times.size() % batches.size()).backward();
    if (optimizer) optimizer->step();
    times.push_back(covey::seconds_since(start));
    if (times.size() != kWarmUp) continue;
    steps = {kWarmUp + std::max(16, static_cast<int>(kSeconds / times.back()))};
    group.broadcast(steps);
  }
  if (mode == "covey" && !(loss(0).item<double>() < first_loss)) covey::fail("the loss did not fall");
  std::sort(times.begin() + kWarmUp, times.end());
  std::array memory = {proportional_mib() - memory_before};
  group.all_reduce(memory, covey::Op::max);
  double model_mib = 0;
  for (const torch::Tensor& parameter : model->parameters())
    model_mib += static_cast<double>(parameter.nbytes()) / (1 << 20);
  if (group.rank() != 0) return;
  std::cout << R"({"ms": )" << 1e3 * times[(kWarmUp + times.size()) / 2] << R"(, "mib": )" << memory[0]
            << R"(, "model_mib": )" << model_mib << "}\n";
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 3) covey::fail("usage: bench-step mlp|convnet covey|compute|memory");
    run(argv[1], argv[2]);
    return 0;
  } catch (const std::exception& error) {
    covey::log(error.what());
    return 1;
  }
}
