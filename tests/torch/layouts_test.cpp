#include <filesystem>

#include "base/text.h"
#include "reference.h"

namespace reference {
namespace {

using covey::TrainingOptions;
using covey::torch::distribute;

// Tokens for the rows of a Batch, and no width that divides evenly.
struct Language : nn::Module {
  explicit Language(bool tie) : tied(tie) { to(torch::kDouble); }

  Tensor forward(const Tensor& x) {
    const Tensor states = tokens((x.flatten(1).slice(1, 0, 5) * 9).to(torch::kLong).remainder(23));
    const Tensor pooled = mix(states).mean(1);
    const Tensor hidden = down(at::dropout(up(pooled).relu_(), 0, true));
    const Tensor last = out(at::layer_norm(wide(hidden), {29}));
    return tied ? last.matmul(tokens->weight.t()) : last;
  }
  Tensor loss(const Batch& rows) { return at::cross_entropy_loss(forward(rows.x), rows.y); }

  bool tied;
  nn::Embedding tokens = register_module("tokens", nn::Embedding(nn::EmbeddingOptions(23, 10).padding_idx(2)));
  nn::Linear mix = register_module("mix", nn::Linear(10, 11));
  nn::Linear up = register_module("up", nn::Linear(11, 131));
  nn::Linear down = register_module("down", nn::Linear(nn::LinearOptions(131, 7).bias(false)));
  nn::Linear wide = register_module("wide", nn::Linear(7, 29));
  nn::Linear out = register_module("out", nn::Linear(29, 10));
};

std::vector<TrainingOptions> layouts() {
  std::vector<double> unequal = {3, 1, 0, 2, 1};
  unequal.resize(size());
  std::vector<TrainingOptions> all = {
      {.layout = {{"*", "mirrored"}}},
      {.layout = {{"*", "factors"}}},
      {.shares = unequal, .layout = {{"*", "sliced-factors"}}},
      {.strategy = "hybrid", .mesh = covey::cat("model:", size())},
      {.strategy = "hybrid",
       .shares = unequal,
       .layout = {{"tokens", "rows"}, {"mix", "columns"}, {"up", "columns"}, {"down", "rows"}, {"out", "rows"}}}};
  if (size() == 4) all.push_back({.strategy = "hybrid", .shares = unequal, .mesh = "data:2,model:2"});
  return all;
}

struct Pair {
  explicit Pair(const TrainingOptions& options, bool tied = false)
      : model(make<Language>(rank(), tied)),
        expected(make<Language>(0, tied)),
        optimizer(distribute(group(), *model, covey::AdamW{.lr = 0.01}, options)),
        theirs(expected->parameters(), torch::optim::AdamWOptions(0.01)) {}

  void backward(const Batch& all) {
    optimizer.set_samples(static_cast<double>(all.own().count()));
    model->loss(all.own()).backward();
    expected->loss(all).backward();
  }
  void train(int steps) {
    for (int index = 0; index < steps; ++index) {
      backward(batch(index, 11));
      step(optimizer);
      step(theirs);
    }
  }
  void check() const { expect_like(*model, *expected, 1e-9); }

  std::shared_ptr<Language> model;
  std::shared_ptr<Language> expected;
  covey::torch::Optimizer optimizer;
  torch::optim::AdamW theirs;
};

TEST(Layouts, MatchOneProcess) {
  for (const TrainingOptions& options : layouts()) {
    for (const bool tied : {false, true}) {
      Pair pair(options, tied);
      pair.train(3);
      pair.backward(batch(7, 1));
      pair.train(2);
      pair.check();
      const torch::NoGradGuard no_grad;
      const Tensor x = batch(9, 11).own().x;
      EXPECT_TRUE(pair.model->forward(x).allclose(pair.expected->forward(x)));
    }
  }
}

TEST(Layouts, GradientsCanBeClearedAndClippedAsEver) {
  for (const TrainingOptions& options : layouts()) {
    Pair pair(options, true);
    for (int index = 0; index < 6; ++index) {
      const Batch all = batch(index, 2 * size());
      pair.model->loss(all.own()).backward();
      pair.expected->loss(all).backward();
      if (index >= 4) {
        pair.optimizer.reduce_gradients();
        EXPECT_NEAR(nn::utils::clip_grad_norm_(pair.model->parameters(), 0.1),
                    nn::utils::clip_grad_norm_(pair.expected->parameters(), 0.1), 1e-9);
      }
      pair.optimizer.step();
      pair.model->zero_grad(index % 2 == 0);
      step(pair.theirs);
    }
    pair.check();
  }
}

TEST(Layouts, AStepThatIsGivenUpLeavesNoTrace) {
  for (const TrainingOptions& options : layouts()) {
    Pair pair(options);
    pair.model->loss(batch(5, 2 * size()).own()).backward();
    pair.optimizer.reduce_gradients();
    for (const Tensor& parameter : pair.model->parameters()) parameter.grad().div_(2);
    pair.optimizer.zero_grad();
    pair.train(2);
    pair.check();
  }
}

TEST(Layouts, AWorkersOwnGradientIsMultipliedOutWhenItIsRead) {
  Pair pair({.layout = {{"*", "factors"}}});
  const Batch own = batch(rank(), 4);
  pair.model->loss(own).backward();
  pair.expected->loss(own).backward();
  EXPECT_TRUE(pair.model->up->weight.grad().allclose(pair.expected->up->weight.grad()));
  EXPECT_TRUE(pair.model->tokens->weight.grad().allclose(pair.expected->tokens->weight.grad()));
}

TEST(Layouts, CheckpointsDoNotDependOnThem) {
  std::array token = {getpid()};
  group().broadcast(token);
  const auto folder = std::filesystem::path(testing::TempDir()) / covey::cat("covey-layouts-", token[0]);
  const auto all = layouts();
  for (std::size_t index = 0; index < all.size(); ++index) {
    Pair first(all[index]);
    first.train(2);
    first.optimizer.save(folder);
    Pair second(all[(index + 1) % all.size()]);
    second.train(1);
    second.optimizer.load(folder);
    second.optimizer.set_samples(static_cast<double>(batch(0, 11).own().count()));
    second.model->loss(batch(0, 11).own()).backward();
    second.optimizer.step();
    first.train(1);
    expect_like(*second.model, *first.expected, 1e-9);
  }
  if (rank() == 0) std::filesystem::remove_all(folder);
}

TEST(Layouts, AModelCanBeBuiltSplit) {
  struct Unmade : nn::Module {
    Tensor forward(const Tensor& x) { return down(up(tokens(x)).tanh()); }
    nn::Embedding tokens = register_module("tokens", covey::torch::unmade_embedding(5, 8));
    nn::Linear up = register_module("up", covey::torch::unmade_linear(8, 301));
    nn::Linear down = register_module("down", covey::torch::unmade_linear(301, 5));
  };
  std::vector<std::shared_ptr<Unmade>> models;
  for (const char* strategy : {"hybrid", "allreduce"}) {
    const auto model = models.emplace_back(make<Unmade>(1));
    EXPECT_THROW(model->forward(batch(0, 9).y), covey::Error);
    auto optimizer = distribute(group(), *model, covey::SGD{.lr = 0.1}, {.strategy = strategy});
    EXPECT_EQ(optimizer.plan().layers[1].choice, size() > 1 && models.size() == 1 ? "columns" : "gradient");
    for (int index = 0; index < 3; ++index) {
      const Tensor labels = batch(index, 2 * size()).own().y;
      at::cross_entropy_loss(model->forward(labels), labels).backward();
      step(optimizer);
    }
  }
  expect_like(*models[0], *models[1]);
}

}  // namespace
}  // namespace reference
