#pragma once

#include "state/exposed.h"
#include "state/slices.h"

namespace covey {

/// The weights of a pipeline's stages. A stage keeps its own in the arena, and any other rank can fetch them into its
/// own arena without the holder's help.
///
/// A loop may edit weights if every rank makes the same edit. A rank that fetched what the holder has already edited
/// would make that edit twice, so the holder sets the originals aside before its loop can touch them.
class StagedWeights {
 public:
  /// At first, every rank's arena counts as current.
  StagedWeights(const std::shared_ptr<Communicator>& communicator, std::uint64_t id, const Arena& arena,
                const Pieces& pieces);

  /// Returns the staged parameter whose place in the arena begins at `place`, if there is one.
  [[nodiscard]] std::optional<std::size_t> parameter_at(const std::byte* place) const;
  [[nodiscard]] bool is_current(std::size_t parameter) const { return entries_.at(parameter).is_current; }
  /// Makes this rank's arena current. Returns true if that took a transfer.
  bool fetch(std::size_t parameter);
  /// Does fetch() for code that may edit the weights.
  bool lend(std::size_t parameter);
  void read(std::size_t parameter, std::byte* whole) const;
  /// Replaces the weights. Every rank does so alike.
  void keep(std::size_t parameter, const std::byte* whole);

  /// The holder is about to update the parameter.
  void outdate(std::size_t parameter);
  /// Gives back the memory of a parameter that this rank does not hold, and does not keep it after a load either.
  void release(std::size_t parameter);
  /// Returns a hash of the changes to lent weights since they were lent or this was last called; 0 if there are none.
  std::uint32_t take_edits();
  /// Call this once all ranks have finished their edits.
  void take_back();

 private:
  struct Entry {
    bool is_current = true;
    bool is_released = false;
    std::optional<std::uint32_t> lent_as;  // The checksum, while the weights are lent.
  };

  [[nodiscard]] bool holds(std::size_t parameter) const { return pieces_.holdings[parameter].is_held_by(rank_); }
  [[nodiscard]] std::size_t flag_offset(std::size_t parameter) const { return arena_.bytes() + parameter; }
  void mark_set_aside(std::size_t parameter, bool is_set_aside);

  int rank_;
  const Arena& arena_;
  const Pieces& pieces_;
  Exposed weights_;
  Exposed originals_;  // It has the arena's layout, followed by a flag for each parameter that is set aside.
  std::vector<Entry> entries_;
};

}  // namespace covey
