#pragma once

#include "base/matrix.h"
#include "group/communicator.h"

namespace covey {

/// A buffer on each rank of a group, which any other rank can read without its holder's help (one-sided access).
class Exposed {
 public:
  Exposed(std::shared_ptr<Communicator> communicator, std::uint64_t id, std::size_t bytes,
          net::Regions::Refresh refresh = {});
  Exposed(std::shared_ptr<Communicator> communicator, std::uint64_t id, std::shared_ptr<net::Memory> memory,
          net::Regions::Refresh refresh = {});
  Exposed(const Exposed&) = delete;
  Exposed& operator=(const Exposed&) = delete;
  ~Exposed();

  [[nodiscard]] std::byte* data() const { return memory_->data(); }
  void read(int rank, std::size_t offset, std::span<std::byte> into) const;
  /// Fills a block of `whole` from where `rank` holds that block alone.
  void read_block(int rank, std::size_t offset, const Block& block, const Matrix& whole) const;
  /// Call before and after writing, to order the writes with the reads that other ranks cause.
  void synchronise() const { communicator_->engine().regions().synchronise(); }

 private:
  std::shared_ptr<Communicator> communicator_;
  std::uint64_t id_;
  std::shared_ptr<net::Memory> memory_;
  net::Regions::Refresh refresh_;
};

}  // namespace covey
