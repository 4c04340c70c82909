#include "net/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>

#include "base/text.h"

namespace covey::net {
namespace {

// A mapping cannot be empty.
std::size_t mapped(std::size_t bytes) { return std::max<std::size_t>(bytes, 1); }

std::byte* map(void* at, std::size_t bytes, int flags, int descriptor, std::size_t offset) {
  void* data = mmap(at, mapped(bytes), PROT_READ | PROT_WRITE, flags, descriptor, static_cast<off_t>(offset));
  if (data == MAP_FAILED) fail_errno(cat("cannot map ", bytes, " bytes of memory"));
  return static_cast<std::byte*>(data);
}

}  // namespace

Memory::Memory(Fd descriptor, std::size_t bytes)
    : descriptor_(std::move(descriptor)),
      size_(bytes),
      data_(map(nullptr, bytes, descriptor_ ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                descriptor_.get(), 0)) {
  madvise(data_, mapped(size_), MADV_HUGEPAGE);  // Advice only: the host's settings decide.
}

Memory::~Memory() { munmap(data_, mapped(size_)); }

std::shared_ptr<Memory> Memory::make_private(std::size_t bytes) {
  return std::shared_ptr<Memory>(new Memory(Fd(), bytes));
}

std::shared_ptr<Memory> Memory::make_shared(std::size_t bytes) {
  Fd descriptor(memfd_create("covey", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!descriptor || ftruncate(descriptor.get(), static_cast<off_t>(mapped(bytes))) != 0 ||
      fcntl(descriptor.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) {
    fail_errno(cat("cannot make ", bytes, " bytes of shared memory"));
  }
  return std::shared_ptr<Memory>(new Memory(std::move(descriptor), bytes));
}

std::shared_ptr<Memory> Memory::attach(Fd descriptor, std::size_t bytes) {
  struct stat status{};
  const int seals = fcntl(descriptor.get(), F_GET_SEALS);
  if (fstat(descriptor.get(), &status) != 0 || static_cast<std::size_t>(status.st_size) != mapped(bytes) || seals < 0 ||
      (seals & F_SEAL_SHRINK) == 0) {
    fail("a peer's shared memory is not the sealed ", bytes, " bytes that were agreed");
  }
  return std::shared_ptr<Memory>(new Memory(std::move(descriptor), bytes));
}

std::shared_ptr<Memory> Memory::mirror(std::size_t offset, std::size_t bytes) const {
  auto both = make_private(2 * bytes);
  map(both->data(), bytes, MAP_SHARED | MAP_FIXED, descriptor(), offset);
  map(both->data() + bytes, bytes, MAP_SHARED | MAP_FIXED, descriptor(), offset);
  return both;
}

}  // namespace covey::net
