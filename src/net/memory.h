#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "net/fd.h"

namespace covey::net {

/// Zeroed, page-aligned memory. A page costs nothing until it is touched.
class Memory {
 public:
  /// Memory that `is_sparse` gets no huge pages, each of which would commit 2 MiB for the first byte that is touched.
  static std::shared_ptr<Memory> make_private(std::size_t bytes, bool is_sparse = false);
  /// Anonymous memory that a process of this host can attach through its descriptor. It has no name to leave behind
  /// and does not count against /dev/shm.
  static std::shared_ptr<Memory> make_shared(std::size_t bytes, bool is_sparse = false);
  /// Refuses memory of another size, and memory that its maker could still shrink.
  static std::shared_ptr<Memory> attach(Fd descriptor, std::size_t bytes);

  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  /// Maps a range of shared memory twice in a row, so that whatever wraps around its end reads as contiguous.
  [[nodiscard]] std::shared_ptr<Memory> mirror(std::size_t offset, std::size_t bytes) const;

  /// Maps `other`'s shared memory at this object's address. Processes that had attached this memory keep the old pages.
  void become(const Memory& other);

  /// Asks for huge pages, which speed up matrix products. Most hosts do not give them to shared memory by default.
  void gather_into_huge_pages(std::size_t offset, std::size_t bytes) const;
  /// Gives the whole pages within a range back. They read as zeros afterwards.
  void release(std::size_t offset, std::size_t bytes) const;

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] int descriptor() const { return descriptor_.get(); }

 private:
  Memory(Fd descriptor, std::size_t bytes, bool is_sparse);

  Fd descriptor_;
  std::size_t size_;
  std::byte* data_;
};

/// Gives back the whole pages of private memory whose values nobody will read again.
void discard_pages(std::span<std::byte> range);

/// Returns how many bytes this process may use when `sharers` processes run on its host. That is the smallest of its
/// share of the host's memory, what its control groups allow, and COVEY_MEMORY.
double available_memory(int sharers);

/// Tells the C library to keep what the process frees. By default it hands a step's activations back to the kernel,
/// and the next step pays a page fault for every 4 KiB of them. Does nothing if GLIBC_TUNABLES is set.
void keep_freed_memory();

}  // namespace covey::net
