#pragma once

#include "covey/group.h"
#include "plan/profile.h"

/// Measurements of workers and links.
namespace covey::survey {

/// Multiplications and additions a second, at their best during `seconds`, or else on average.
double product_rate(std::size_t threads, double seconds, bool best);

/// Collective: this worker's host, memory and link. It takes about a tenth of a second between hosts.
plan::Machine measure_machine(const Group& group);

/// As fractions of the fastest, where any that is nearly as fast counts as its equal.
void make_relative(std::span<double> speeds);

/// Collective: by speed and memory, for layers whose shards are `bytes` in all.
std::vector<double> shares_for_split_layers(const Group& group, std::size_t threads, double bytes);

}  // namespace covey::survey
