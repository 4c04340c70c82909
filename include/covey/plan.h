#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace covey {

/// Machines like this one, which need not exist.
struct Cluster {
  int workers = 2;
  double link_rate = 125e6;  ///< Bytes a second, each way.
  double delay = 1e-4;       ///< Seconds from one host to another.
};

/// Bytes a second, from a rate such as "1gbit" or "100 Mbit/s".
double parse_link_rate(std::string_view text);

/// Bytes are what all workers together send to other hosts in a step. Memory is in bytes, on the worker that needs
/// most.
struct LayerPlan {
  std::string layer;
  std::string choice;
  double bytes = 0;
  double seconds = 0;  ///< On the link and in the update, some of which overlaps other work.
  double memory = 0;
};

/// How a job exchanges each layer, and what a step should then cost. The figures are 0 where nothing was measured.
struct PlanSummary {
  std::vector<LayerPlan> layers;
  int workers = 1;
  double link_rate = 0;  ///< Of the slowest link.
  double delay = 0;
  double bytes = 0;
  double seconds = 0;
  double memory = 0;
  double seconds_alone = 0;  ///< For the fastest worker, on the same global batch.
  std::vector<int> slowing;  ///< Ranks without which the job would be faster.
  double seconds_without = 0;

  [[nodiscard]] std::string table() const;
};

}  // namespace covey
