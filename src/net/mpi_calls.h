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
  /// A call returns null on success, or else the error's text.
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

  /// When MPI is finalised, by Covey or by the program, it first calls `before_end(with)`.
  virtual Fault start(void (*before_end)(void*), void* with, Start* start) = 0;
  virtual void finalise() = 0;
  virtual void make_progress() = 0;

  virtual Fault send(const void* data, int bytes, int peer, int tag, Request* request) = 0;
  virtual Fault receive(void* data, int bytes, int peer, int tag, Request* request) = 0;
  /// For a receive, `bytes` is set to the number of bytes received.
  virtual bool is_done(Request* request, int* bytes) = 0;
  virtual void cancel(Request* request) = 0;

  virtual Fault take_largest(int* value) = 0;
  virtual Fault all_gather(const void* own, int bytes, void* all) = 0;

 protected:
  ~MpiCalls() = default;
};

/// Returns null if the library was built for another version of this interface.
extern "C" MpiCalls* covey_open_mpi(int version);

}  // namespace covey::net
