#pragma once

#include "kernels/rule.h"
#include "state/exposed.h"
#include "state/slices.h"

namespace covey {

/// The optimizer's state for the pieces that this rank owns. Between steps any rank can read all of it alone.
class OptimizerState {
 public:
  OptimizerState(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Arena& arena,
                 const Pieces& pieces);

  [[nodiscard]] std::array<std::byte*, kStateSlots> of(const Piece& piece) const;

  /// Describes one slot of a parameter's state as a whole, with `data` left null.
  [[nodiscard]] Tensor describe(std::size_t parameter) const;
  /// Fills `whole` from all its owners.
  void read(std::size_t parameter, std::size_t slot, std::span<std::byte> whole) const;
  /// Keeps this rank's pieces of `whole`; zeros if that is empty.
  void write(std::size_t parameter, std::size_t slot, std::span<const std::byte> whole);
  /// Fetches this rank's pieces from the state of another plan, in which the parameter is not split.
  void take_over(const OptimizerState& old, std::size_t parameter, std::size_t slot);

  std::vector<std::int64_t> updates;  ///< By parameter, on every rank. One that had no gradient is not updated.

 private:
  struct Run {
    int owner;
    std::size_t in_whole;
    std::size_t in_state;
    std::size_t bytes;
  };

  [[nodiscard]] std::size_t place(const Piece& piece, std::size_t slot) const;
  [[nodiscard]] std::vector<Run> runs(std::size_t parameter, std::size_t slot) const;
  [[nodiscard]] Matrix as_whole(std::size_t parameter, std::size_t slot, std::span<const std::byte> bytes) const;

  int rank_;
  const Arena& arena_;
  const Pieces& pieces_;
  Exposed memory_;
};

}  // namespace covey
