// An elastic training loop with no framework, which starts in milliseconds.
//
//   elastic_toy points       lists the fault points
//   elastic_toy train WHO    trains for 3 epochs of 40 steps, and saves to "checkpoint" after each
//
// WHO calls save(): "all", the present "chief", or the process whose RANK is "0". While the file "slow" exists, the
// loop crawls. While "hold" exists, a worker that has finished does not leave the job.
#include <cmath>
#include <iostream>
#include <thread>

#include "base/environment.h"
#include "base/fault_point.h"
#include "base/log.h"
#include "base/time.h"
#include "engine/make_strategy.h"
#include "strategy/snapshots.h"

namespace {

using namespace covey;

constexpr std::int64_t kEpochs = 3;
constexpr std::int64_t kBatch = 7;
constexpr std::int64_t kSamples = 40 * kBatch;

void say(const std::string& line) { std::cout << line + "\n" << std::flush; }

Tensor describe(const char* name, std::span<double> values) {
  return {name, DType::float64, {std::ssize(values)}, {}, reinterpret_cast<std::byte*>(values.data())};
}

class Loop {
 public:
  explicit Loop(Group group)
      : group_(std::move(group)),
        strategy_(make_strategy(group_,
                                {.parameters = {describe("wide", wide_), describe("narrow", narrow_)},
                                 .buffers = {describe("mean_row", mean_row_)},
                                 .can_redo_steps = true},
                                {})),
        sampler_(Sampler(group_.rank(), group_.size(), kSamples, {.batch_size = kBatch, .shuffle = true})),
        snapshots_(*strategy_, group_, rules_, sampler_) {
    strategy_->set_rules(rules_);
    snapshots_.track([this] { return cat(passes_); },
                     [this](const std::string& saved) { passes_ = std::stoll(saved); });
    if (has_checkpoint("checkpoint", group_)) passes_ = std::stoll(strategy_->load("checkpoint", state()));
  }

  void run(const std::string& who_saves) {
    while (sampler().position().epoch < kEpochs) {
      while (const auto share = next_share()) step(*share);
      const bool saves = who_saves == "chief" ? group_.rank() == 0 : who_saves == get_variable("RANK");
      if (saves || who_saves == "all") strategy_->save("checkpoint", state());
      say(cat("past the save of epoch ", sampler().position().epoch));
    }
    while (strategy_->stand_in()) continue;
    const Recovery* recovery = strategy_->parts().recovery;
    if (recovery != nullptr && !recovery->is_current()) return;
    say(cat("finished after ", passes_, " passes with weight ", fixed(weights(0).back(), 14)));
    while (std::filesystem::exists("hold")) std::this_thread::sleep_for(Seconds(0.02));
  }

 private:
  Sampler& sampler() {
    if (!sampler_) fail("the loop has no sampler");
    return *sampler_;
  }

  [[nodiscard]] std::span<double> weights(std::size_t parameter) const {
    const Tensor& tensor = strategy_->arena().parameter(parameter);
    return {reinterpret_cast<double*>(tensor.data), tensor.count()};
  }

  TrainingState state() {
    snapshots_.roll_back();
    const Arena& arena = strategy_->arena();
    return {.model = {arena.parameter(0), arena.parameter(1), describe("mean_row", mean_row_)},
            .sampler = &sampler(),
            .extra = cat(passes_)};
  }

  std::optional<Share> next_share() {
    if (snapshots_.must_recover()) snapshots_.recover();
    if (!snapshots_.before_batch()) return std::nullopt;
    auto share = sampler().next();
    if (!share) snapshots_.end_epoch();
    strategy_->set_batch(share ? static_cast<double>(share->indices.size()) : 0,
                         share ? static_cast<double>(share->total) : 0, nullptr);
    return share;
  }

  // Each row pulls every weight towards a target of its own, so a row that is lost or repeated shows in the result.
  void step(const Share& share) {
    const auto rows = static_cast<double>(share.indices.size());
    mean_row_[0] *= 0.99;
    for (const std::int64_t row : share.indices) mean_row_[0] += 0.01 * static_cast<double>(row) / rows;
    for (std::size_t parameter = rules_.size(); parameter-- > 0;) {
      auto* gradient = reinterpret_cast<double*>(strategy_->arena().gradient(parameter));
      for (std::int64_t place = 1; const double weight : weights(parameter)) {
        double sum = 0;
        for (const std::int64_t row : share.indices) sum += weight - static_cast<double>(row * place % 13);
        *gradient++ = sum / rows;
        ++place;
      }
      strategy_->gradients().ready(parameter, false);
    }
    snapshots_.before_step();
    strategy_->step();
    if (snapshots_.must_recover()) snapshots_.recover();
    snapshots_.end_step();
    for (std::size_t parameter = 0; parameter < rules_.size(); ++parameter) strategy_->gradients().dropped(parameter);
    ++passes_;
    if (std::filesystem::exists("slow")) std::this_thread::sleep_for(Seconds(0.25));
  }

  std::vector<double> wide_ = std::vector<double>(3000);
  std::vector<double> narrow_ = std::vector<double>(5);
  std::vector<double> mean_row_ = {0};
  std::vector<Rule> rules_ = std::vector<Rule>(2, SGD{.lr = 1e-3, .momentum = 0.9});
  std::int64_t passes_ = 0;
  Group group_;
  std::unique_ptr<Strategy> strategy_;
  std::optional<Sampler> sampler_;
  Snapshots snapshots_;
};

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.at(0) == "points") {
    say(join(kFaultPointNames, "\n"));
  } else {
    Loop(init()).run(words.at(1));
  }
} catch (const std::exception& error) {
  log(error.what());
  return 1;
}
