#pragma once

#include "state/exposed.h"
#include "state/slices.h"

namespace covey {

/// This rank's blocks of the split parameters: its *shards*.
///
/// A split parameter keeps its place in the arena, which costs no memory until gather() fills it. From then until the
/// next update, that whole copy is authoritative, so callers may edit it if every rank makes the same edit.
class Shards {
 public:
  Shards(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Arena& arena, const Pieces& pieces);

  [[nodiscard]] Matrix of(std::size_t parameter) const;
  [[nodiscard]] std::byte* of(const Piece& piece) const { return memory_.data() + piece.owned_offset; }
  /// Returns the split parameter whose place in the arena begins at `place`, if there is one.
  [[nodiscard]] std::optional<std::size_t> parameter_at(const std::byte* place) const;

  /// These two need no help from the other ranks.
  void gather(std::size_t parameter);
  void read(std::size_t parameter, std::byte* whole) const;

  /// Replaces the shard with its block of `whole`.
  void keep(std::size_t parameter, const std::byte* whole);
  /// Copies edits of the gathered copy into the shard. All ranks must have finished their edits.
  void settle(std::size_t parameter);
  [[nodiscard]] bool is_gathered(std::size_t parameter) const { return gathered_[parameter]; }
  /// A hash of the changes to gathered copies since they were gathered or this was last called; 0 if there are none.
  std::uint32_t take_edits();
  void forget_gathered(std::size_t parameter) { gathered_[parameter] = false; }

 private:
  [[nodiscard]] Matrix whole_at(std::size_t parameter, const std::byte* data) const;

  int rank_;
  const Arena& arena_;
  const Pieces& pieces_;
  Exposed memory_;
  std::vector<bool> gathered_;
  std::vector<std::optional<std::uint32_t>> checksums_;
  std::vector<std::size_t> offsets_;
};

}  // namespace covey
