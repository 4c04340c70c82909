#include "gpu/driver.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "cuda/kernels.h"
#include "cuda/nccl_library.h"

namespace covey::gpu {
namespace {

static_assert(sizeof(ncclUniqueId) == sizeof(FabricAddress) && sizeof(cudaUUID_t) == sizeof(Identity));

Fault fault_of(cudaError_t status) { return status == cudaSuccess ? nullptr : cudaGetErrorString(status); }

Fault fault_of(ncclResult_t status) {
  if (status == ncclSuccess || status == ncclInProgress) return nullptr;
  thread_local std::string text;
  text = std::string(Nccl::get().ncclGetErrorString(status)) + ": " + Nccl::get().ncclGetLastError(nullptr);
  return text.c_str();
}

cudaStream_t as_stream(void* stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t as_event(void* event) { return static_cast<cudaEvent_t>(event); }
ncclComm_t as_communicator(void* fabric) { return static_cast<ncclComm_t>(fabric); }

// The current device belongs to the thread, and the framework relies on it, so this guard restores it. The exception is
// a thread that never chose one, since making device 0 current there would take memory on it.
class OnDevice {
 public:
  explicit OnDevice(int index) : index_(index) {
    thread_local bool has_chosen = false;
    const bool is_new = !std::exchange(has_chosen, true) && syscall(SYS_gettid) != getpid();
    if (is_new || cudaGetDevice(&before_) != cudaSuccess) before_ = index;
    cudaSetDevice(index);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    if (before_ != index_) cudaSetDevice(before_);
  }

 private:
  int index_;
  int before_ = 0;
};

class Cuda final : public Driver {
 public:
  explicit Cuda(int index) : index_(index) {}

  Fault start() {
    if (const Fault fault = fault_of(cudaInitDevice(index_, 0, 0))) return fault;
    return on_device([] { return load_kernels(); });
  }

  Fault identify(Identity* identity) override {
    cudaDeviceProp properties{};
    const cudaError_t status = cudaGetDeviceProperties(&properties, index_);
    std::memcpy(identity->data(), &properties.uuid, identity->size());
    // To NCCL, one GPU under two names of hosts is two GPUs.
    const char* const host = std::getenv("NCCL_HOSTID");
    for (std::size_t at = 0; host != nullptr && host[at] != 0; ++at) (*identity)[at % identity->size()] ^= host[at];
    return fault_of(status);
  }

  Fault allocate(Place place, std::size_t bytes, void** memory) override {
    if (place == Place::pinned) {
      const Fault fault =
          on_device([&] { return cudaHostAlloc(memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped); });
      if (fault == nullptr) std::memset(*memory, 0, bytes);
      return fault;
    }
    void* stream = nullptr;
    Fault fault = make_stream(&stream);
    if (fault != nullptr) return fault;
    fault = on_device([&] { return cudaMalloc(memory, bytes); });
    if (fault == nullptr) fault = on_device([&] { return cudaMemsetAsync(*memory, 0, bytes, as_stream(stream)); });
    if (fault == nullptr) fault = synchronise(stream);
    destroy_stream(stream);
    return fault;
  }

  void release(Place place, void* memory) override {
    on_device([&] { return place == Place::pinned ? cudaFreeHost(memory) : cudaFree(memory); });
  }

  Fault pin(void* memory, std::size_t bytes) override {
    return on_device([&] { return cudaHostRegister(memory, bytes, cudaHostRegisterPortable); });
  }

  void unpin(void* memory) override {
    on_device([&] { return cudaHostUnregister(memory); });
  }

  // The stream has priority over the framework's, so gradients leave during the backward pass. CUDA clamps it.
  Fault make_stream(void** stream) override {
    return on_device([&] {
      return cudaStreamCreateWithPriority(reinterpret_cast<cudaStream_t*>(stream), cudaStreamNonBlocking, -1);
    });
  }

  void destroy_stream(void* stream) override {
    on_device([&] { return cudaStreamDestroy(as_stream(stream)); });
  }

  Fault synchronise(void* stream) override {
    return on_device([&] { return cudaStreamSynchronize(as_stream(stream)); });
  }

  Fault copy(void* stream, void* to, const void* from, std::size_t bytes) override {
    return on_device([&] { return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, as_stream(stream)); });
  }

  Fault launch(void* stream, const Launch& launch) override {
    return on_device([&] { return launch_kernel(as_stream(stream), launch); });
  }

  Fault make_event(void* stream, void** event) override {
    return on_device([&] {
      const cudaError_t status =
          cudaEventCreateWithFlags(reinterpret_cast<cudaEvent_t*>(event), cudaEventDisableTiming);
      return status == cudaSuccess ? cudaEventRecord(as_event(*event), as_stream(stream)) : status;
    });
  }

  void destroy_event(void* event) override {
    on_device([&] { return cudaEventDestroy(as_event(event)); });
  }

  Fault follow(void* stream, void* event) override {
    return on_device([&] { return cudaStreamWaitEvent(as_stream(stream), as_event(event), 0); });
  }

  Fault query(void* event, bool* done) override {
    return on_device([&] {
      const cudaError_t status = cudaEventQuery(as_event(event));
      *done = status == cudaSuccess;
      return status == cudaErrorNotReady ? cudaSuccess : status;
    });
  }

  Fault make_address(FabricAddress* address) override {
    return on_device([&] { return Nccl::get().ncclGetUniqueId(reinterpret_cast<ncclUniqueId*>(address)); });
  }

  Fault connect(const FabricAddress& address, int rank, int size, void** fabric) override {
    ncclUniqueId id;
    std::memcpy(&id, address.data(), sizeof id);
    ncclConfig_t settings = NCCL_CONFIG_INITIALIZER;
    settings.blocking = 0;
    return on_device([&] {
      return Nccl::get().ncclCommInitRankConfig(reinterpret_cast<ncclComm_t*>(fabric), size, id, rank, &settings);
    });
  }

  Fault exchange(void* fabric, void* stream, const Transfer* transfers, std::size_t count) override {
    return on_device([&] {
      Nccl::get().ncclGroupStart();
      for (const Transfer* next = transfers; next < transfers + count; ++next) {
        // ncclGroupEnd() returns the first error of these.
        next->sends ? Nccl::get().ncclSend(next->data, next->bytes, ncclUint8, next->peer, as_communicator(fabric),
                                           as_stream(stream))
                    : Nccl::get().ncclRecv(next->data, next->bytes, ncclUint8, next->peer, as_communicator(fabric),
                                           as_stream(stream));
      }
      return Nccl::get().ncclGroupEnd();
    });
  }

  Fault poll(void* fabric, bool* ready) override {
    ncclResult_t state = ncclSuccess;
    const Fault fault = fault_of(Nccl::get().ncclCommGetAsyncError(as_communicator(fabric), &state));
    *ready = state == ncclSuccess;
    return fault != nullptr ? fault : fault_of(state);
  }

  void abort(void* fabric) override {
    on_device([&] { return Nccl::get().ncclCommAbort(as_communicator(fabric)); });
  }

  Fault fabric_version(int* version) override {
    *version = 0;
    return Nccl::get().is_loaded() ? fault_of(Nccl::get().ncclGetVersion(version)) : nullptr;
  }

 private:
  template <class Call>
  Fault on_device(Call call) const {
    const OnDevice guard(index_);
    return fault_of(call());
  }

  int index_;
};

}  // namespace

__attribute__((visibility("default"))) Fault covey_open_gpu(int version, int index, Driver** driver) {
  if (version != Driver::kVersion) return "libcovey_cuda.so belongs to another release of Covey";
  if (index == kHostModel) return nullptr;
  static std::mutex mutex;
  static auto& opened = *new std::map<int, Cuda>;  // Tensors are freed through it until the process has gone.
  const std::scoped_lock lock(mutex);
  Cuda& cuda = opened.try_emplace(index, index).first->second;
  *driver = &cuda;
  return cuda.start();
}

}  // namespace covey::gpu
