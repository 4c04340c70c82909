#pragma once

#include <array>

#include "group/communicator.h"
#include "state/slices.h"

namespace covey {

/// The other workers' arenas: attached where they share this host's memory, and reached by puts where they do not.
class Replicas {
 public:
  /// Collective. Uses the ids from `id` to `id + 1`.
  Replicas(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Arena& arena);
  Replicas(const Replicas&) = delete;
  Replicas& operator=(const Replicas&) = delete;
  ~Replicas();

  /// Returns null for a rank on another host.
  [[nodiscard]] std::byte* of(int rank, Arena::Half half) const;
  /// Appends the piece's place in every other arena on this host.
  void add_nearby(Arena::Half half, const Piece& piece, std::vector<std::byte*>& places) const;
  /// Moves this stretch of every arena on this host to huge pages, which commits its memory.
  void use_huge_pages(std::size_t offset, std::size_t bytes) const;
  /// Starts sending this rank's copy of the piece to every other host.
  void send_far(Arena::Half half, const Piece& piece) const;
  [[nodiscard]] bool any_far() const { return !far_.empty(); }
  /// Returns the ranks on this host, including this one.
  [[nodiscard]] const std::vector<int>& near_ranks() const { return near_; }

 private:
  std::shared_ptr<Communicator> communicator_;
  std::uint64_t id_;
  std::vector<std::array<std::shared_ptr<net::Memory>, 2>> arenas_;
  std::vector<int> near_;
  std::vector<int> far_;
};

}  // namespace covey
