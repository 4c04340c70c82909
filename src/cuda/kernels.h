#pragma once

#include <cuda_runtime_api.h>

#include "gpu/launch.h"

namespace covey::gpu {

/// Loads all kernels at once. By default CUDA loads each at its first launch, and may then wait for the whole device.
cudaError_t load_kernels();
cudaError_t launch_kernel(cudaStream_t stream, const Launch& launch);

}  // namespace covey::gpu
