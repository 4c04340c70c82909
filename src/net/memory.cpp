#include "net/memory.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <mutex>

#include "base/elements.h"
#include "base/environment.h"
#include "base/text.h"
#include "net/memory_pools.h"

namespace covey::net {
namespace {

// A mapping cannot be empty.
std::size_t mapped(std::size_t bytes) { return std::max<std::size_t>(bytes, 1); }

std::byte* map(void* at, std::size_t bytes, int flags, int descriptor, std::size_t offset) {
  void* data = mmap(at, mapped(bytes), PROT_READ | PROT_WRITE, flags, descriptor, static_cast<off_t>(offset));
  if (data == MAP_FAILED) fail_errno(cat("cannot map ", bytes, " bytes of memory"));
  return static_cast<std::byte*>(data);
}

constexpr std::size_t kHugePage = 2 * kMiB;

// A huge page needs an address that is a multiple of its size.
std::byte* map_aligned(std::size_t bytes, int descriptor) {
  constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  const int flags = descriptor >= 0 ? MAP_SHARED : kPrivate;
  if (bytes < kHugePage) return map(nullptr, bytes, flags, descriptor, 0);
  const std::size_t length = round_up(bytes, getpagesize());
  std::byte* room = map(nullptr, length + kHugePage, kPrivate, -1, 0);
  const std::size_t before = -reinterpret_cast<std::uintptr_t>(room) % kHugePage;
  if (before > 0) munmap(room, before);
  munmap(room + before + length, kHugePage - before);
  return map(room + before, bytes, flags | MAP_FIXED, descriptor, 0);
}

void advise_whole_pages(std::span<std::byte> range, int advice) {
  const std::size_t page = getpagesize();
  const std::size_t before = -reinterpret_cast<std::uintptr_t>(range.data()) % page;
  if (range.size() >= before + page) madvise(range.data() + before, (range.size() - before) / page * page, advice);
}

}  // namespace

Memory::Memory(Fd descriptor, std::size_t bytes, bool is_sparse)
    : descriptor_(std::move(descriptor)), size_(bytes), data_(map_aligned(bytes, descriptor_.get())) {
  madvise(data_, mapped(size_),
          is_sparse ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);  // Advice only: the host's settings decide.
}

void Memory::gather_into_huge_pages(std::size_t offset, std::size_t bytes) const {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, from Linux 6.1. An older kernel refuses it, which does no harm.
  for (std::size_t at = round_up(offset, kHugePage); at + kHugePage <= offset + bytes; at += kHugePage) {
    static_cast<void>(*static_cast<volatile std::byte*>(data_ + at));  // The kernel needs one page to be present.
    if (madvise(data_ + at, kHugePage, kCollapse) != 0 && errno != EAGAIN) return;
  }
}

void Memory::release(std::size_t offset, std::size_t bytes) const {
  advise_whole_pages({data_ + offset, bytes}, descriptor_ ? MADV_REMOVE : MADV_DONTNEED);
}

void discard_pages(std::span<std::byte> range) { advise_whole_pages(range, MADV_DONTNEED); }

Memory::~Memory() { munmap(data_, mapped(size_)); }

std::shared_ptr<Memory> Memory::make_private(std::size_t bytes, bool is_sparse) {
  return std::shared_ptr<Memory>(new Memory(Fd(), bytes, is_sparse));
}

std::shared_ptr<Memory> Memory::make_shared(std::size_t bytes, bool is_sparse) {
  Fd descriptor(memfd_create("covey", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!descriptor || ftruncate(descriptor.get(), static_cast<off_t>(mapped(bytes))) != 0 ||
      fcntl(descriptor.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) {
    fail_errno(cat("cannot make ", bytes, " bytes of shared memory"));
  }
  return std::shared_ptr<Memory>(new Memory(std::move(descriptor), bytes, is_sparse));
}

std::shared_ptr<Memory> Memory::attach(Fd descriptor, std::size_t bytes) {
  struct stat status{};
  const int seals = fcntl(descriptor.get(), F_GET_SEALS);
  if (fstat(descriptor.get(), &status) != 0 || static_cast<std::size_t>(status.st_size) != mapped(bytes) || seals < 0 ||
      (seals & F_SEAL_SHRINK) == 0) {
    fail("a peer's shared memory is not the sealed ", bytes, " bytes that were agreed");
  }
  return std::shared_ptr<Memory>(new Memory(std::move(descriptor), bytes, false));
}

std::shared_ptr<Memory> Memory::mirror(std::size_t offset, std::size_t bytes) const {
  auto both = make_private(2 * bytes);
  map(both->data(), bytes, MAP_SHARED | MAP_FIXED, descriptor(), offset);
  map(both->data() + bytes, bytes, MAP_SHARED | MAP_FIXED, descriptor(), offset);
  return both;
}

void Memory::become(const Memory& other) {
  Fd descriptor(fcntl(other.descriptor(), F_DUPFD_CLOEXEC, 0));
  map(data_, size_, MAP_SHARED | MAP_FIXED, descriptor.get(), 0);
  madvise(data_, mapped(size_), MADV_HUGEPAGE);
  descriptor_ = std::move(descriptor);
}

double available_memory(int sharers) {
  std::vector<MemoryPool> pools = memory_pools();
  for (MemoryPool& pool : pools) pool.bytes /= sharers;
  return share_of_memory(pools, {});
}

void keep_freed_memory() {
  if (get_variable("GLIBC_TUNABLES")) return;
  // Where a sanitizer has replaced malloc, this call initialises glibc's, which two threads must not do at once.
  static std::once_flag once;
  std::call_once(once, [] {
    mallopt(M_MMAP_THRESHOLD, 32 * kMiB);  // This is the largest value that glibc accepts.
    mallopt(M_TRIM_THRESHOLD, 1024 * kMiB);
    // Aligning a tensor leaves scraps beside it. In fast bins they keep freed tensors from merging, and the heap grows.
    mallopt(M_MXFAST, 0);
  });
}

}  // namespace covey::net
