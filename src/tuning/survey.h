#pragma once

#include "covey/group.h"
#include "plan/profile.h"

/// Measurements of workers and links.
namespace covey::survey {

/// Collective. Returns every worker's values, by rank.
template <class T>
std::vector<T> from_all(const Group& group, std::span<const T> own) {
  std::vector<T> all(own.size() * group.size());
  group.all_gather(std::as_bytes(own), std::as_writable_bytes(std::span(all)));
  return all;
}
template <class T>
std::vector<T> one_from_each(const Group& group, const T& own) {
  return from_all(group, std::span(&own, 1));
}

/// Measures multiplications and additions a second for `seconds`. Returns the peak with `best`, and otherwise the mean.
double product_rate(std::size_t threads, double seconds, bool best);

/// Collective. Measures this worker's host, memory and link, which takes about a tenth of a second between hosts.
/// Its `memory` includes the bytes that the worker has `held` so far.
plan::Machine measure_machine(const Group& group, double held = 0);

/// Returns how much of a worker's `memory` it can still fill. A control group's limit also covers what the process
/// already has, such as its framework.
double memory_to_spare(double memory);

/// Collective. Measures the machines' links again if a step takes much more or less time than was `predicted`.
void measure_again_if_wrong(const Group& group, std::span<plan::Machine> machines, double predicted, double measured);

/// Turns speeds into fractions of the fastest. A worker that is nearly as fast counts as its equal.
void make_relative(std::span<double> speeds);

/// Collective. Returns the workers' shares, by speed and memory, of split layers that take `bytes` in all.
std::vector<double> shares_for_split_layers(const Group& group, std::size_t threads, double bytes);

}  // namespace covey::survey
