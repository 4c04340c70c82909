#pragma once

#include <functional>

namespace covey {

/// An adapter turns this on if its framework computes with OpenMP, as PyTorch does. OpenMP's threads spin for a while
/// after each operator and would take the cores from any others, so in_parallel() then uses them as its pool.
void use_openmp_threads(bool use);

/// Calls `body` once on each of those threads. It returns false, and calls nothing, if they are not in use.
bool run_on_openmp_threads(std::function<void()> body);

}  // namespace covey
