#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "covey/training.h"

namespace covey {

/// A hypothetical cluster of machines like this one, for which a plan can be predicted.
struct Cluster {
  int workers = 2;
  double link_rate = 125e6;  ///< Bytes a second, each way.
  double delay = 1e-4;       ///< Seconds from one host to another.
};

/// Changes to a job, for which a plan can be predicted. What is left empty stays as it is.
struct PlanChanges {
  std::optional<double> batch_size;  ///< The rows of the global batch.
  std::string strategy;              ///< It is "auto", "hybrid", "allreduce", "pipeline" or "local-sgd".
  std::optional<Compression> compression;
  std::optional<std::int64_t> local_steps;  ///< It is for "local-sgd".
};

/// Converts a rate such as "1gbit" or "100 Mbit/s" to bytes a second.
double parse_link_rate(std::string_view text);

/// One layer's part of a plan. `bytes` is what all workers together send to other hosts in a step. `memory` is in
/// bytes, on the worker that needs most.
struct LayerPlan {
  std::string layer;
  std::string choice;
  double bytes = 0;
  double seconds = 0;  ///< Time on the link and in the update, some of which overlaps other work.
  double memory = 0;
};

/// How a job exchanges each layer, and what a step should then cost. The figures are 0 where nothing was measured.
struct PlanSummary {
  std::vector<LayerPlan> layers;
  int workers = 1;
  double link_rate = 0;  ///< The slowest link's rate, in bytes a second.
  double delay = 0;
  double bytes = 0;
  double seconds = 0;
  double memory = 0;
  double seconds_alone = 0;  ///< How long the fastest worker alone would take for the same global batch.
  std::vector<int> slowing;  ///< Ranks without which the job would be faster.
  double seconds_without = 0;
  std::vector<int> idle;  ///< Ranks that have no stage in a pipeline.
  double batch_size = 0;  ///< The rows of the global batch, if they are known.
  /// A sentence that names the smallest change that would make the workers pay, or pay better. It may be empty.
  std::string advice;

  /// Says whether the workers are faster than one alone, and which of them do not pay. It is empty with no figures.
  [[nodiscard]] std::string verdict() const;
  /// Gives the verdict, the advice, and a row for each group of like layers.
  [[nodiscard]] std::string table() const;
};

}  // namespace covey
