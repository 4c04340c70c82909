#include <torch/nn/modules/activation.h>

#include <set>

#include "reference.h"

namespace reference {
namespace {

nn::Sequential layers() {
  torch::manual_seed(0);
  nn::Sequential model(nn::Conv2d(2, 3, 3), nn::Flatten(), nn::Linear(48, 90));
  for (int block = 0; block < 3; ++block) {
    model->push_back(nn::ReLU(nn::ReLUOptions(true)));
    model->push_back(nn::Linear(90, 90));
  }
  model->push_back(nn::Linear(90, 5));
  model->to(torch::kDouble);
  return model;
}

Tensor mean_loss(const Tensor& scores, const Tensor& labels) { return at::cross_entropy_loss(scores, labels); }
double count_labels(const Tensor& labels) { return labels.ne(-100).sum().item<double>(); }

class Chains : public testing::TestWithParam<const char*> {};

TEST_P(Chains, MatchOneProcessWithCountsEmptySharesAndSeveralCalls) {
  nn::Sequential model = layers();
  nn::Sequential expected = layers();
  auto optimizer = covey::torch::distribute(group(), *model, covey::SGD{.lr = 0.1, .momentum = 0.9},
                                            {.strategy = GetParam(), .clip_norm = 0.5});
  torch::optim::SGD theirs(expected->parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
  for (int index = 0; index < 5; ++index) {
    for (const std::int64_t rows : {11, 2}) {
      Batch all = batch(index, rows);
      all = {all.x.to(torch::kDouble), all.y.index_fill(0, torch::tensor({0}), -100)};
      const Tensor loss = mean_loss(expected->forward(all.x), all.y);
      loss.backward();
      EXPECT_NEAR(optimizer.forward_backward(model, mean_loss, all.own().x, all.own().y, count_labels),
                  loss.item<double>(), 1e-12);
    }
    nn::utils::clip_grad_norm_(expected->parameters(), 0.5);
    step(optimizer);
    step(theirs);
    const Tensor x = batch(9, 3).x.to(torch::kDouble);
    EXPECT_TRUE(rank() != index % size() || model->forward(x).allclose(expected->forward(x)));
  }
  expect_like(*model, *expected, 1e-9);
  std::set<std::string> choices;
  for (const covey::LayerPlan& layer : optimizer.plan().layers) choices.insert(layer.choice);
  choices.erase("stage 0");
  const bool has_stages = std::ranges::any_of(choices, [](const auto& choice) { return choice.starts_with("stage"); });
  EXPECT_EQ(has_stages, size() > 1 && std::string_view(GetParam()) == "pipeline");
}

INSTANTIATE_TEST_SUITE_P(Strategies, Chains, testing::Values("pipeline", "auto"));

TEST(Pipelines, PassAnErrorOnToEveryWorker) {
  nn::Sequential model = layers();
  auto optimizer = covey::torch::distribute(group(), *model, covey::SGD{}, {.strategy = "pipeline"});
  const Batch own = batch(0, 10).own();
  optimizer.forward_backward(model, mean_loss, own.x.to(torch::kDouble), own.y);
  const auto failing = [](const Tensor&, const Tensor&) -> Tensor { throw covey::Error("a bad label"); };
  EXPECT_THAT([&] { optimizer.forward_backward(model, failing, own.x.to(torch::kDouble), own.y); },
              testing::ThrowsMessage<covey::Error>(testing::HasSubstr("a bad label")));
}

}  // namespace
}  // namespace reference
