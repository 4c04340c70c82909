#pragma once

#include "plan/balance.h"
#include "worker/report.h"

namespace covey {

/// Moves the shares of a sampler's batches to match the workers' speeds.
class Balancer {
 public:
  /// The sampler may be null. It must live until the next call.
  void use(Sampler* sampler) { sampler_ = sampler != nullptr && !sampler->has_fixed_shares() ? sampler : nullptr; }
  void describe(Report& report) const;
  /// Every worker calls it with the same reports. Returns the global batch's size, or 0 if its shares cannot change.
  /// If `wanted` is not empty, those shares replace the ones that follow the speeds.
  double after_step(std::span<const Report> reports, std::span<const double> wanted);

 private:
  Sampler* sampler_ = nullptr;
  plan::Balance balance_;
  bool has_wanted_shares_ = false;
};

}  // namespace covey
