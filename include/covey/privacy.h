#pragma once

#include <cstdint>

namespace covey {

/// Returns the epsilon that `rounds` of federated training spend, by the Rényi accountant. Each round samples every
/// client with probability `fraction`, and adds Gaussian noise of `noise` times the clipping norm.
double privacy_epsilon(double fraction, double noise, std::int64_t rounds, double delta);

}  // namespace covey
