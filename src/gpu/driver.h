#pragma once

#include <array>

#include "gpu/launch.h"

/// What the core asks of libcovey_cuda.so, which it loads when a model is on a GPU. The two may have other C++
/// libraries, so only plain values cross, and no exception.
namespace covey::gpu {

/// An error message, or null on success.
using Fault = const char*;

using Identity = std::array<char, 16>;
using FabricAddress = std::array<char, 128>;

struct Transfer {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  int peer = 0;
  bool sends = false;
};

/// One GPU, for as long as the process lives. Any thread may call it. Methods that take a stream only queue work there.
class Driver {
 public:
  static constexpr int kVersion = 3;
  enum class Place : std::uint8_t { device, pinned };

  virtual Fault identify(Identity* identity) = 0;

  /// The memory is zeroed. A failure leaves the GPU usable.
  virtual Fault allocate(Place place, std::size_t bytes, void** memory) = 0;
  virtual void release(Place place, void* memory) = 0;
  virtual Fault pin(void* memory, std::size_t bytes) = 0;
  virtual void unpin(void* memory) = 0;

  /// The new stream synchronises with other streams only through events.
  virtual Fault make_stream(void** stream) = 0;
  virtual void destroy_stream(void* stream) = 0;
  virtual Fault synchronise(void* stream) = 0;
  /// Copies between any two kinds of memory.
  virtual Fault copy(void* stream, void* to, const void* from, std::size_t bytes) = 0;
  virtual Fault launch(void* stream, const Launch& launch) = 0;

  virtual Fault make_event(void* stream, void** event) = 0;
  virtual void destroy_event(void* event) = 0;
  virtual Fault follow(void* stream, void* event) = 0;
  virtual Fault query(void* event, bool* done) = 0;

  /// A *fabric* is NCCL's communicator. After connect() and exchange(), nothing else may be asked of it or queued on
  /// that stream until poll() says that it is ready. One thread at a time may call it.
  virtual Fault make_address(FabricAddress* address) = 0;
  virtual Fault connect(const FabricAddress& address, int rank, int size, void** fabric) = 0;
  virtual Fault exchange(void* fabric, void* stream, const Transfer* transfers, std::size_t count) = 0;
  virtual Fault poll(void* fabric, bool* ready) = 0;
  /// Ends the fabric's kernels, and frees it.
  virtual void abort(void* fabric) = 0;
  /// Gives NCCL's version as one number, such as 22903 for 2.29.3, or 0 if there is no NCCL to load.
  virtual Fault fabric_version(int* version) = 0;

 protected:
  ~Driver() = default;
};

/// As an `index`, it stands for a model in the host's memory. Only an emulator gives a driver for that.
constexpr int kHostModel = -1;

extern "C" Fault covey_open_gpu(int version, int index, Driver** driver);

}  // namespace covey::gpu
