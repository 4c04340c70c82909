#pragma once

#include "covey/group.h"
#include "gpu/gpu.h"

namespace covey::gpu {

/// NCCL's communicator, or why there is none.
struct NcclConnection {
  void* fabric = nullptr;
  std::string failure;  ///< It is the same on every rank.
};

/// Collective. It succeeds on all ranks or on none, and a failure leaves the group and the GPU usable.
NcclConnection connect_nccl(const Group& group, Gpu& gpu);

}  // namespace covey::gpu
