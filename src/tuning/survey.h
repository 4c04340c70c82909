#pragma once

#include "covey/group.h"
#include "plan/profile.h"

/// Measurements of workers and links.
namespace covey::survey {

/// Measures multiplications and additions a second for `seconds`. Returns the peak with `best`, and otherwise the mean.
double product_rate(std::size_t threads, double seconds, bool best);

/// Collective. Measures this worker's host, memory and link, which takes about a tenth of a second between hosts.
plan::Machine measure_machine(const Group& group);

/// Turns speeds into fractions of the fastest. A worker that is nearly as fast counts as its equal.
void make_relative(std::span<double> speeds);

/// Collective. Returns the workers' shares, by speed and memory, of split layers that take `bytes` in all.
std::vector<double> shares_for_split_layers(const Group& group, std::size_t threads, double bytes);

}  // namespace covey::survey
