#include <mpi.h>

#include <array>
#include <cstring>

#include "net/mpi_calls.h"

namespace covey::net {
namespace {

// A handle is a pointer in Open MPI and an int in MPICH.
static_assert(sizeof(MPI_Request) <= sizeof(MpiCalls::Request::handle));

MPI_Request handle_of(const MpiCalls::Request& request) {
  MPI_Request handle{};
  std::memcpy(static_cast<void*>(&handle), &request.handle, sizeof(MPI_Request));
  return handle;
}

MpiCalls::Request request_of(MPI_Request handle) {
  MpiCalls::Request request{.is_pending = handle != MPI_REQUEST_NULL};
  std::memcpy(&request.handle, static_cast<const void*>(&handle), sizeof(MPI_Request));
  return request;
}

MpiCalls::Fault fault_of(int result) {
  if (result == MPI_SUCCESS) return nullptr;
  thread_local std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(result, text.data(), &length);
  return text.data();
}

class Calls final : public MpiCalls {
 public:
  Fault start(void (*before_end)(void*), void* with, Start* start) override {
    int started = 0;
    int threads = 0;
    MPI_Initialized(&started);
    started != 0 ? MPI_Query_thread(&threads) : MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threads);
    if (threads < (started != 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SERIALIZED))
      return "Covey calls MPI from threads of its own; start MPI with MPI_THREAD_MULTIPLE, or leave that to Covey";
    MPI_Comm_dup(MPI_COMM_WORLD, &world_);
    MPI_Comm_set_errhandler(world_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(world_, &start->rank);
    MPI_Comm_size(world_, &start->size);
    start->is_ours = started == 0;
    // MPI_Finalize() deletes this attribute first of all.
    before_end_ = before_end;
    int key = 0;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, &Calls::end, &key, this);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, with);
    return nullptr;
  }

  void finalise() override { MPI_Finalize(); }

  void make_progress() override {
    int found = 0;
    MPI_Iprobe(MPI_ANY_SOURCE, 0, world_, &found, MPI_STATUS_IGNORE);
  }

  Fault send(const void* data, int bytes, int peer, int tag, Request* request) override {
    MPI_Request handle = MPI_REQUEST_NULL;
    const int result = MPI_Isend(data, bytes, MPI_BYTE, peer, tag, world_, &handle);
    *request = request_of(handle);
    return fault_of(result);
  }

  Fault receive(void* data, int bytes, int peer, int tag, Request* request) override {
    MPI_Request handle = MPI_REQUEST_NULL;
    const int result = MPI_Irecv(data, bytes, MPI_BYTE, peer, tag, world_, &handle);
    *request = request_of(handle);
    return fault_of(result);
  }

  bool is_done(Request* request, int* bytes) override {
    if (!request->is_pending) return true;
    MPI_Request handle = handle_of(*request);
    MPI_Status status;
    int done = 0;
    const int result = MPI_Test(&handle, &done, &status);
    *request = request_of(handle);
    if (result != MPI_SUCCESS || done == 0) return false;
    if (bytes != nullptr) MPI_Get_count(&status, MPI_BYTE, bytes);
    return true;
  }

  void cancel(Request* request) override {
    MPI_Request handle = handle_of(*request);
    MPI_Cancel(&handle);
  }

  Fault take_largest(int* value) override {
    return fault_of(MPI_Allreduce(MPI_IN_PLACE, value, 1, MPI_INT, MPI_MAX, world_));
  }

  Fault all_gather(const void* own, int bytes, void* all) override {
    return fault_of(MPI_Allgather(own, bytes, MPI_BYTE, all, bytes, MPI_BYTE, world_));
  }

 private:
  static int end(MPI_Comm /*self*/, int /*key*/, void* with, void* calls) {
    static_cast<Calls*>(calls)->before_end_(with);
    return MPI_SUCCESS;
  }

  MPI_Comm world_ = MPI_COMM_NULL;
  void (*before_end_)(void*) = nullptr;
};

}  // namespace

MpiCalls* covey_open_mpi(int version) {
  static Calls calls;
  return version == MpiCalls::kVersion ? &calls : nullptr;
}

}  // namespace covey::net
