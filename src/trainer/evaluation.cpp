#include "trainer/evaluation.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "trainer/progress.h"

namespace covey::trainer {

double log_sum_exp(std::span<const float> scores) {
  const double top = std::ranges::max(scores);
  double sum = 0;
  for (const float score : scores) sum += std::exp(score - top);
  return top + std::log(sum);
}

Evaluation evaluate(const Group& group, Learner& learner, const Dataset& data, const JobFile& job) {
  const Split& test = data.test;
  const bool classifies = job.model.task == Task::classification;
  std::array<double, 3> sums{};
  auto& [loss, metric, count] = sums;
  const std::vector<std::int64_t> parts = test.parts(group);
  Sampler sampler(group.rank(), group.size(), test.size(group),
                  {.batch_size = job.sampling.batch_size,
                   .shares = group.size() > 1 ? job.training.shares : std::vector<double>(),
                   .parts = parts});
  while (auto share = sampler.next()) {
    for (std::int64_t& index : share->indices) index = test.indices[index];
    const std::vector<float> outputs = learner.infer(*test.samples, share->indices);
    if (share->indices.empty()) continue;  // This comes after infer(), since split layers need every worker.
    const std::size_t width = outputs.size() / share->indices.size();
    for (std::size_t row = 0; row < share->indices.size(); ++row, ++count) {
      const auto scores = std::span(outputs).subspan(row * width, width);
      if (classifies) {
        const auto label = static_cast<std::ptrdiff_t>(test.targets[share->indices[row]]);
        loss += log_sum_exp(scores) - scores[label];
        metric += std::ranges::max_element(scores) - scores.begin() == label ? 1 : 0;
      }
      for (std::size_t output = 0; !classifies && output < width; ++output) {
        const std::vector<float>& scale = data.encoding.targets.scale;
        const double square = std::pow(scores[output] - test.targets[share->indices[row] * width + output], 2) /
                              static_cast<double>(width);
        loss += square;
        metric += square * std::pow(scale[output % scale.size()], 2);
      }
    }
  }
  group.all_reduce(sums);
  return {.loss = loss / count,
          .metric = classifies ? metric / count : std::sqrt(metric / count),
          .samples = std::isnan(count) ? 0 : std::llround(count)};
}

double score_of(const Evaluation& test, Task task) { return task == Task::classification ? test.metric : -test.loss; }

std::string describe(const Evaluation& test, Task task, nlohmann::ordered_json& line) {
  const bool classifies = task == Task::classification;
  line.update({{"test_loss", test.loss},
               {classifies ? "test_accuracy" : "test_rmse", test.metric},
               {"test_samples", test.samples}});
  return cat("  test loss ", fixed(test.loss, 4),
             classifies ? cat("  accuracy ", fixed(100 * test.metric, 2), "%") : cat("  rmse ", test.metric));
}

}  // namespace covey::trainer
