#pragma once

#include <cstdint>

/// What the core asks of libcovey_mpi.so. It is loaded only for a job that uses MPI, since merely loading Open MPI can
/// take 0.4 s, and hooks the process's calls for memory. The two may have other C++ libraries, so only plain values
/// cross, and no exception.
namespace covey::net {

/// One thread at a time may call it. All calls are on a copy of MPI_COMM_WORLD.
class MpiCalls {
 public:
  static constexpr int kVersion = 1;
  /// Null, or what went wrong.
  using Fault = const char*;

  struct Request {
    std::uint64_t handle = 0;
    bool is_pending = false;
  };

  struct Start {
    int rank = 0;
    int size = 0;
    bool is_ours = false;  ///< The program had not started MPI, and will not finalise it.
  };

  /// `before_end(with)` is called first of all when MPI is finalised, whoever does that.
  virtual Fault start(void (*before_end)(void*), void* with, Start* start) = 0;
  virtual void finalise() = 0;
  virtual void make_progress() = 0;

  virtual Fault send(const void* data, int bytes, int peer, int tag, Request* request) = 0;
  virtual Fault receive(void* data, int bytes, int peer, int tag, Request* request) = 0;
  /// `bytes` gets what a receive has brought.
  virtual bool is_done(Request* request, int* bytes) = 0;
  virtual void cancel(Request* request) = 0;

  virtual Fault take_largest(int* value) = 0;
  virtual Fault all_gather(const void* own, int bytes, void* all) = 0;

 protected:
  ~MpiCalls() = default;
};

/// Null for another version.
extern "C" MpiCalls* covey_open_mpi(int version);

}  // namespace covey::net
