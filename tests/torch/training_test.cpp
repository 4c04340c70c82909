#include <cmath>
#include <filesystem>

#include "reference.h"

namespace reference {
namespace {

namespace optim = torch::optim;
using covey::torch::distribute;

template <class Theirs, class Options>
void compare(const covey::Rule& rule, const Options& options, torch::Dtype dtype = torch::kFloat,
             double tolerance = 5e-5) {
  const auto model = make<Net>(rank());  // Rank 0's weights must win.
  const auto expected = make<Net>(0);
  model->to(dtype);
  expected->to(dtype);
  auto optimizer = distribute(group(), *model, rule);
  Theirs theirs(expected->parameters(), options);
  for (int index = 0; index < 20; ++index) {
    Batch all = batch(index, 17);
    all.x = all.x.to(dtype);
    backward(*model, optimizer, all.own());
    step(optimizer);
    expected->loss(all.x, all.y).backward();
    step(theirs);
  }
  expect_like(*model, *expected, tolerance);
}

// In float64 an error in a rule cannot hide behind rounding.
template <class Theirs, class Options>
void compare_in_both_precisions(const covey::Rule& rule, const Options& options) {
  compare<Theirs>(rule, options);
  compare<Theirs>(rule, options, torch::kDouble, 1e-10);
}

TEST(Rules, SGD) {
  compare_in_both_precisions<optim::SGD>(covey::SGD{.lr = 0.1}, optim::SGDOptions(0.1));
  compare_in_both_precisions<optim::SGD>(
      covey::SGD{.lr = 0.05, .momentum = 0.9, .dampening = 0.2, .weight_decay = 0.01},
      optim::SGDOptions(0.05).momentum(0.9).dampening(0.2).weight_decay(0.01));
  compare_in_both_precisions<optim::SGD>(covey::SGD{.lr = 0.05, .momentum = 0.9, .nesterov = true},
                                         optim::SGDOptions(0.05).momentum(0.9).nesterov(true));
}

TEST(Rules, Adam) {
  compare_in_both_precisions<optim::Adam>(covey::Adam{.eps = 1e-6}, optim::AdamOptions().eps(1e-6));
  compare_in_both_precisions<optim::Adam>(
      covey::Adam{.beta1 = 0.8, .beta2 = 0.9, .eps = 1e-5, .weight_decay = 0.1, .amsgrad = true},
      optim::AdamOptions().betas({0.8, 0.9}).eps(1e-5).weight_decay(0.1).amsgrad(true));
}

TEST(Rules, AdamW) { compare_in_both_precisions<optim::AdamW>(covey::AdamW{}, optim::AdamWOptions()); }

TEST(Rules, Adagrad) {
  compare_in_both_precisions<optim::Adagrad>(covey::Adagrad{.lr = 1e-3, .eps = 1e-6},
                                             optim::AdagradOptions(1e-3).eps(1e-6));
  compare_in_both_precisions<optim::Adagrad>(
      covey::Adagrad{.lr_decay = 0.1, .weight_decay = 0.1, .initial_accumulator_value = 0.5},
      optim::AdagradOptions().lr_decay(0.1).weight_decay(0.1).initial_accumulator_value(0.5));
}

TEST(Rules, RMSprop) {
  compare_in_both_precisions<optim::RMSprop>(covey::RMSprop{.lr = 1e-4, .eps = 1e-6},
                                             optim::RMSpropOptions(1e-4).eps(1e-6));
  compare_in_both_precisions<optim::RMSprop>(
      covey::RMSprop{.lr = 1e-4, .eps = 1e-5, .weight_decay = 0.1, .momentum = 0.5, .centered = true},
      optim::RMSpropOptions(1e-4).eps(1e-5).weight_decay(0.1).momentum(0.5).centered(true));
}

// A model and its reference, under SGD with momentum and decay.
template <class Model = Net>
struct Pair {
  template <class... Arguments>
  explicit Pair(const covey::TrainingOptions& options = {}, Arguments... arguments)
      : model(make<Model>(0, arguments...)),
        expected(make<Model>(0, arguments...)),
        optimizer(distribute(group(), *model, covey::SGD{.lr = 0.05, .momentum = 0.9, .weight_decay = 0.1}, options)),
        theirs(expected->parameters(), optim::SGDOptions(0.05).momentum(0.9).weight_decay(0.1)) {}

  void step_both() {
    step(optimizer);
    step(theirs);
  }
  void check() const { expect_like(*model, *expected); }

  std::shared_ptr<Model> model;
  std::shared_ptr<Model> expected;
  covey::torch::Optimizer optimizer;
  optim::SGD theirs;
};

TEST(Training, OneSampleAgainstSevenAndEmptyShares) {
  Pair pair;
  for (int index = 0; index < 3; ++index) {
    const Batch all = batch(index, 8);
    backward(*pair.model, pair.optimizer, size() == 1 ? all : all.rows(rank() < 2 ? rank() : 8, rank() == 0 ? 1 : 8));
    pair.expected->loss(all.x, all.y).backward();
    pair.step_both();
  }
  pair.check();
}

TEST(Training, RanksWithFewerBatchesStandIn) {
  for (const int fewer : {5, 0}) {
    Pair pair;
    for (int index = 0; index < 6; ++index) {
      const Batch all = batch(index, 2L * size());
      const Batch counted = index < fewer ? all : all.rows(2L * size() - 2, 2L * size());
      pair.expected->loss(counted.x, counted.y).backward();
      step(pair.theirs);
      if (index >= fewer && rank() != size() - 1) continue;
      backward(*pair.model, pair.optimizer, all.own());
      step(pair.optimizer);
    }
    pair.optimizer.join();
    pair.check();
  }
}

struct Heads : nn::Module {
  Tensor loss(int head, const Batch& rows) { return heads[head](trunk(rows.x.flatten(1)).tanh()).square().mean(); }

  nn::Linear trunk = register_module("trunk", nn::Linear(72, 9));
  std::array<nn::Linear, 3> heads = {register_module("a", nn::Linear(9, 4)), register_module("b", nn::Linear(9, 4)),
                                     register_module("idle", nn::Linear(9, 4))};
};

TEST(Training, EachRankUsesItsOwnHeadAndTheIdleOneStays) {
  Pair<Heads> pair;
  for (int index = 0; index < 4; ++index) {
    pair.model->loss((rank() + index) % 2, batch(10 * index + rank(), 3)).backward();
    for (int other = 0; other < size(); ++other)
      (pair.expected->loss((other + index) % 2, batch(10 * index + other, 3)) / size()).backward();
    pair.step_both();
  }
  pair.check();
  EXPECT_TRUE(pair.model->heads[2]->weight.equal(make<Heads>(0)->heads[2]->weight));
}

TEST(Training, SeveralPassesThroughDifferentLayersAddUp) {
  Pair<Heads> pair;
  int seed = 0;
  for (const int passes : {2, 2, 3, 1}) {
    for (int pass = 0; pass < passes; ++pass) {
      const Batch all = batch(++seed, 7 + 4 * pass);
      const auto quiet = passes == 3 && pass < 2 ? pair.optimizer.no_sync() : nullptr;
      pair.optimizer.set_samples(static_cast<double>(all.own().count()));
      pair.model->loss(pass % 2, all.own()).backward();
      pair.expected->loss(pass % 2, all).backward();
    }
    pair.step_both();
  }
  pair.check();
}

TEST(Training, ClippingComesAfterTheMean) {
  for (const bool by_hand : {false, true}) {
    nn::Module model;
    const Tensor weight = model.register_parameter("weight", torch::zeros({1}));
    auto optimizer = distribute(group(), model, covey::SGD{.lr = 1}, {.clip_norm = by_hand ? 0 : 0.5});
    (weight * (rank() % 2 == 0 ? 10 : -8)).sum().backward();
    if (by_hand) {
      optimizer.reduce_gradients();
      nn::utils::clip_grad_norm_(model.parameters(), 0.5);
    }
    optimizer.step();
    EXPECT_NEAR(weight.item<float>(), -0.5, 1e-6);
  }
}

TEST(Training, ClippingMatchesLibTorchs) {
  Pair pair({.clip_norm = 0.3});
  for (int index = 0; index < 5; ++index) {
    const Batch all = batch(index, 11);
    backward(*pair.model, pair.optimizer, all.own());
    pair.expected->loss(all.x, all.y).backward();
    EXPECT_NEAR(pair.optimizer.step().gradient_norm, nn::utils::clip_grad_norm_(pair.expected->parameters(), 0.3),
                1e-5);
    pair.model->zero_grad();
    step(pair.theirs);
  }
  pair.check();
}

struct Tied : nn::Module {
  Tied() { output = register_parameter("output", tokens->weight); }
  Tensor loss(const Tensor& ids) {
    return at::cross_entropy_loss(at::linear(tokens(ids).tanh(), output), (ids + 1) % 5);
  }

  nn::Embedding tokens = register_module("tokens", nn::Embedding(5, 8));
  Tensor output;
};

TEST(Training, TiedEmbeddingsStayTied) {
  const auto model = make<Tied>(0);
  const auto expected = make<Tied>(0);
  auto optimizer = distribute(group(), *model, covey::SGD{.lr = 0.1});
  optim::SGD theirs({expected->output}, 0.1);
  for (int index = 0; index < 5; ++index) {
    const Batch all = batch(index, 3L * size());
    model->loss(all.own().y).backward();
    step(optimizer);
    expected->loss(all.y).backward();
    step(theirs);
  }
  expect_like(*model, *expected);
  EXPECT_EQ(model->output.data_ptr(), model->tokens->weight.data_ptr());
}

TEST(Training, GroupsHaveTheirOwnRulesAndFollowTheSchedule) {
  const auto model = make<Net>(0);
  const auto expected = make<Net>(0);
  auto optimizer = distribute(
      group(), *model,
      {{model->wide->parameters(), covey::SGD{.lr = 0.2}}, {model->last->parameters(), covey::Adagrad{.eps = 1e-4}}});
  optimizer.set_schedule(covey::Schedule{.kind = covey::Schedule::Kind::step, .step_size = 2, .gamma = 0.5});
  optim::SGD first(expected->wide->parameters(), 0.2);
  optim::Adagrad second(expected->last->parameters(), optim::AdagradOptions().eps(1e-4));
  for (int index = 0; index < 6; ++index) {
    const Batch all = batch(index, 9);
    backward(*model, optimizer, all.own());
    step(optimizer);
    expected->loss(all.x, all.y).backward();
    for (optim::Optimizer* theirs : std::array<optim::Optimizer*, 2>{&first, &second}) {
      step(*theirs);
      auto& options = theirs->param_groups()[0].options();
      if (index % 2 == 1) options.set_lr(options.get_lr() / 2);
    }
  }
  expect_like(*model, *expected);
}

// Two forward passes and one backward pass, with later rows centred on 10.
void train_with_batch_norm(Pair<Net>& pair, std::int64_t rows) {
  for (int index = 0; index < 3; ++index) {
    const std::array batches = {batch(index, rows), batch(100 + index, rows)};
    for (const Batch& all : batches) all.x.slice(0, rows / 2) += 10;
    const auto loss = [&](Net& model, const Batch& first, const Batch& second) {
      const Tensor one = model.loss(first.x, first.y);
      return one + model.loss(second.x, second.y);
    };
    pair.optimizer.set_samples(static_cast<double>(batches[0].own().count()));
    loss(*pair.model, batches[0].own(), batches[1].own()).backward();
    loss(*pair.expected, batches[0], batches[1]).backward();
    pair.step_both();
  }
}

TEST(Training, SynchronisedBatchNormIsOneProcessesWithAnyShares) {
  for (const std::int64_t rows : {13, 3}) {
    Pair pair({.sync_batch_norm = true}, true);
    train_with_batch_norm(pair, rows);
    expect_like(*pair.model, *pair.expected, 1e-4);
  }
}

TEST(Training, LocalBatchNormsBuffersStillAgree) {
  Pair pair({}, true);
  train_with_batch_norm(pair, 2L * size());
  expect_like(*pair.model, *pair.model, 0);
  EXPECT_GT(pair.model->norm->running_mean.abs().max().item<float>(), 0.1);
  EXPECT_EQ(pair.model->norm->num_batches_tracked.item<int>(), 6);
}

TEST(Training, ANaNMakesAllSkipAndADroppedBatchCountsForNothing) {
  Pair pair;
  const Batch all = batch(0, 2L * size());
  backward(*pair.model, pair.optimizer, all.own(), rank() == size() - 1 ? NAN : 1);
  testing::internal::CaptureStderr();
  EXPECT_FALSE(pair.optimizer.step().applied);
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::HasSubstr(rank() == 0 ? "rank " + std::to_string(size() - 1) : ""));
  pair.optimizer.zero_grad();
  pair.check();

  if (rank() == 0) backward(*pair.model, pair.optimizer, all.own());
  pair.expected->loss(all.rows(0, 2).x, all.rows(0, 2).y).backward();
  pair.step_both();
  pair.check();
}

TEST(Training, BFloat16WeightsFollowTheReferenceWithinTheirPrecision) {
  compare<optim::SGD>(covey::SGD{.lr = 0.05}, optim::SGDOptions(0.05), torch::kBFloat16, 0.02);
}

// 24 samples in batches of 6, through `workers` from wherever the folder's checkpoint stands; all if `steps` is 0.
std::vector<std::int64_t> train_with_loader(const covey::Group& workers, Net& model,
                                            const std::filesystem::path& folder, int steps) {
  const Batch all = batch(0, 24);
  auto optimizer = distribute(workers, model, covey::Adam{.lr = 0.01, .eps = 1e-5}, {.sync_batch_norm = true});
  covey::torch::Loader loader(optimizer, all.x, torch::arange(24), {.batch_size = 6, .shuffle = true, .seed = 3});
  optimizer.resume(folder);
  std::vector<std::int64_t> uses(24);
  while (loader.epoch() < 2 && (steps == 0 || optimizer.steps() < steps)) {
    for (auto& [x, indices] : loader) {
      model.loss(x, all.y.index_select(0, indices)).backward();
      step(optimizer);
      for (const std::int64_t index : std::span(indices.data_ptr<std::int64_t>(), indices.numel())) ++uses[index];
      if (optimizer.steps() == steps) break;
    }
  }
  if (steps > 0) optimizer.save(folder);
  workers.all_reduce(uses);
  return uses;
}

TEST(Servers, SynchronousOnesMatchOneProcess) {
  for (const std::string strategy : {"reduction-server", "parameter-server"}) {
    const auto expected = make<Net>(0);
    torch::optim::SGD theirs(expected->parameters(), torch::optim::SGDOptions(0.05).momentum(0.9));
    const auto model = make<Net>(rank());
    auto ours =
        covey::torch::distribute(group(), *model, covey::SGD{.lr = 0.05, .momentum = 0.9}, {.strategy = strategy});
    for (int index = 0; index < 4; ++index) {
      const Batch all = batch(index, 7);
      expected->loss(all.x, all.y).backward();
      backward(*model, ours, all.own());
      step(theirs);
      step(ours);
    }
    expect_like(*model, *expected);
  }
}

TEST(Servers, AsynchronousOnesLearnInTheSameLoopAndEndAlike) {
  const Batch all = batch(0, 40);
  for (const std::string strategy : {"downpour", "distributed-hogwild", "local-sgd", "federated"}) {
    const auto model = make<Net>(rank());
    auto optimizer = covey::torch::distribute(group(), *model, covey::Adam{.lr = 0.003}, {.strategy = strategy});
    const auto before = model->loss(all.x, all.y).item<double>();
    for (covey::torch::Loader loader(optimizer, all.x, all.y, {.batch_size = 20}); loader.epoch() < 20;) {
      for (auto& [x, y] : loader) {
        model->loss(x, y).backward();
        step(optimizer);
      }
    }
    optimizer.join();
    EXPECT_LT(model->loss(all.x, all.y).item<double>(), 0.9 * before) << strategy;
    expect_like(*model, *model);
  }
}

TEST(Resume, MidEpochOnAnotherNumberOfWorkers) {
  std::array job = {getpid()};
  group().broadcast(job);
  const auto folder = std::filesystem::path(testing::TempDir()) / ("covey-" + std::to_string(job[0]));
  const covey::Group alone = group().subgroup({rank()});
  const auto unbroken = make<Net>(0, true);
  train_with_loader(alone, *unbroken, folder / "none", 0);

  std::vector<std::int64_t> before(24);
  const covey::Group two = group().split(rank() < 2 ? 0 : 1);
  if (rank() < 2) before = train_with_loader(two, *make<Net>(0, true), folder, 2);
  group().broadcast(before);
  for (const covey::Group& workers : {alone, group()}) {
    const auto model = make<Net>(7, true);
    std::vector<std::int64_t> uses = train_with_loader(workers, *model, folder, 0);
    std::ranges::transform(uses, before, uses.begin(), std::plus<>());
    EXPECT_THAT(uses, testing::Each(2));
    expect_like(*model, *unbroken, 1e-4);
  }
  if (rank() == 0) std::filesystem::remove_all(folder);
}

TEST(Resume, FromWhatTrainsAlone) {
  std::array job = {getpid()};
  group().broadcast(job);
  const auto folder = std::filesystem::path(testing::TempDir()) / ("covey-frozen-" + std::to_string(job[0]));
  const auto frozen = [](int seed) {
    auto model = make<Net>(seed);
    model->wide->weight.requires_grad_(false);
    return model;
  };
  const auto model = frozen(0);
  const auto expected = frozen(0);
  const Tensor kept = model->conv->weight.detach();
  auto optimizer = distribute(group(), *model, covey::SGD{.lr = 0.1});
  optim::SGD theirs(expected->parameters(), 0.1);
  EXPECT_TRUE(kept.equal(expected->conv->weight));
  const Batch all = batch(0, 12);
  backward(*model, optimizer, all.own());
  step(optimizer);
  expected->loss(all.x, all.y).backward();
  step(theirs);
  optimizer.save(folder, "{}", covey::torch::Saved::only_trained);

  const auto resumed = frozen(0);
  distribute(group(), *resumed, covey::SGD{.lr = 0.1}).load(folder);
  expect_like(*resumed, *expected);
  const auto other = frozen(1);
  EXPECT_THROW(distribute(group(), *other, covey::SGD{.lr = 0.1}).load(folder), covey::Error);
  if (rank() > 0) return;
  EXPECT_LT(std::filesystem::file_size(folder / "model.safetensors"), model->wide->weight.nbytes());
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace reference
