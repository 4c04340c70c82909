#pragma once

#include <nlohmann/json_fwd.hpp>

#include "trainer/learner.h"

namespace covey::trainer {

struct Evaluation {
  double loss = 0;    ///< Cross entropy, or the mean squared error on the scale that is trained.
  double metric = 0;  ///< Accuracy, or the root mean squared error in the data's own unit.
  std::int64_t samples = 0;
};

/// Collective. Each sample counts once, on any number of workers.
Evaluation evaluate(const Group& group, Learner& learner, const Dataset& data, const JobFile& job);

/// The logarithm of the sum of the exponentials, which turns scores into log probabilities.
double log_sum_exp(std::span<const float> scores);

/// Returns one number by which to compare evaluations. Higher is better.
double score_of(const Evaluation& test, Task task);
/// Adds the evaluation to a `line` of metrics, and returns it in words.
std::string describe(const Evaluation& test, Task task, nlohmann::ordered_json& line);

}  // namespace covey::trainer
