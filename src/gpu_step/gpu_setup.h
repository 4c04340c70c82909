#pragma once

#include "gpu_step/on_gpu.h"

namespace covey {

/// Finds out which workers have GPUs, and connects them. All of its methods are collective.
class GpuSetup {
 public:
  /// Adds what it finds to `facts`.
  GpuSetup(const Group& group, const ModelDescription& model, Facts& facts);

  /// If NCCL cannot connect the GPUs, it adds the reason to `facts` and returns false.
  bool connect(Facts& facts);
  /// Calls `make` if this worker's model is on the CPU, and make_on_gpu() otherwise.
  std::unique_ptr<Strategy> make_strategy(const ModelDescription& model, const Configuration& config,
                                          const MakeOnHost& make);

 private:
  Group group_;
  std::shared_ptr<gpu::Gpu> gpu_;
  std::vector<bool> is_frozen_;
  std::unique_ptr<gpu::Fabric> fabric_;
};

}  // namespace covey
