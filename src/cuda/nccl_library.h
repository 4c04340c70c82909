#pragma once

#include <dlfcn.h>
#include <nccl.h>

namespace covey::gpu {

/// NCCL, which is loaded at its first use. A process can have only one, so PyTorch's is taken if that has loaded it.
class Nccl {
  template <class Function>
  Function* find(const char* name) {
    void* const function = library_ != nullptr ? dlsym(library_, name) : nullptr;
    is_complete_ = is_complete_ && function != nullptr;
    return reinterpret_cast<Function*>(function);
  }

  void* library_ = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  bool is_complete_ = true;

 public:
  static const Nccl& get() {
    static const Nccl nccl;
    return nccl;
  }

  /// If this is false, nothing else may be called.
  [[nodiscard]] bool is_loaded() const { return is_complete_; }

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is the name that is declared.
#define COVEY_NCCL_FUNCTION(name) decltype(&::name) name = find<decltype(::name)>(#name)
  COVEY_NCCL_FUNCTION(ncclGetVersion);
  COVEY_NCCL_FUNCTION(ncclGetErrorString);
  COVEY_NCCL_FUNCTION(ncclGetLastError);
  COVEY_NCCL_FUNCTION(ncclGetUniqueId);
  COVEY_NCCL_FUNCTION(ncclCommInitRankConfig);
  COVEY_NCCL_FUNCTION(ncclCommGetAsyncError);
  COVEY_NCCL_FUNCTION(ncclCommAbort);
  COVEY_NCCL_FUNCTION(ncclGroupStart);
  COVEY_NCCL_FUNCTION(ncclGroupEnd);
  COVEY_NCCL_FUNCTION(ncclSend);
  COVEY_NCCL_FUNCTION(ncclRecv);
#undef COVEY_NCCL_FUNCTION
};

}  // namespace covey::gpu
