#include "cuda/kernels.h"
#include "gpu/threads.h"

namespace covey::gpu {
namespace {

using namespace threads;

constexpr unsigned kAllLanes = 0xffffffffU;
constexpr unsigned kWarps = kBlockThreads / kWarp;

__global__ __launch_bounds__(kBlockThreads) void run_update_floats(const Launch launch) {
  if (!is_skipped(launch)) update_floats(Task(launch, blockIdx.x), threadIdx.x);
}

__global__ __launch_bounds__(kBlockThreads) void run_update_doubles(const Launch launch) {
  if (!is_skipped(launch)) update_doubles(Task(launch, blockIdx.x), threadIdx.x);
}

__global__ __launch_bounds__(kBlockThreads) void run_combine(const Launch launch) {
  combine(Task(launch, blockIdx.x), threadIdx.x);
}

__global__ __launch_bounds__(kBlockThreads) void run_encode(const Launch launch) {
  const Task task(launch, blockIdx.x);
  if (task.job->form == Compression::bfloat16) return encode_bfloat16(task, threadIdx.x);
  const unsigned lane = threadIdx.x % kWarp;
  for (std::uint64_t run = task.begin + threadIdx.x / kWarp * kRun; run < task.end; run += kWarps * kRun) {
    std::uint32_t largest = largest_of_run(task, run, lane);
    for (unsigned distance = kWarp / 2; distance > 0; distance /= 2)
      largest = Max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    encode_run(task, run, lane, largest);
  }
}

__global__ __launch_bounds__(kBlockThreads) void run_add_up(const Launch launch) {
  __shared__ double reals[kWarps];
  __shared__ std::uint64_t wholes[kWarps];
  Sums sums = add_up(launch.kernel, Task(launch, blockIdx.x), threadIdx.x);
  for (unsigned distance = kWarp / 2; distance > 0; distance /= 2) {
    sums.real += __shfl_xor_sync(kAllLanes, sums.real, distance);
    sums.whole += __shfl_xor_sync(kAllLanes, sums.whole, distance);
  }
  if (threadIdx.x % kWarp == 0) {
    reals[threadIdx.x / kWarp] = sums.real;
    wholes[threadIdx.x / kWarp] = sums.whole;
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (unsigned warp = 1; warp < kWarps; ++warp) {
    sums.real += reals[warp];
    sums.whole += wholes[warp];
  }
  hand_in(launch, blockIdx.x, sums);
}

cudaError_t start(void (*kernel)(Launch), cudaStream_t stream, Launch launch) {
  void* arguments[] = {&launch};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), launch.blocks, kBlockThreads, arguments, 0, stream);
}

}  // namespace

cudaError_t launch_kernel(cudaStream_t stream, const Launch& launch) {
  switch (launch.kernel) {
    case Kernel::update: {
      const cudaError_t status = start(run_update_floats, stream, launch);
      return status == cudaSuccess && launch.has_doubles ? start(run_update_doubles, stream, launch) : status;
    }
    case Kernel::combine: return start(run_combine, stream, launch);
    case Kernel::encode: return start(run_encode, stream, launch);
    default: return start(run_add_up, stream, launch);
  }
}

cudaError_t load_kernels() {
  cudaFuncAttributes attributes{};
  for (const auto kernel : {run_update_floats, run_update_doubles, run_combine, run_encode, run_add_up}) {
    if (const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel); status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

}  // namespace covey::gpu
