#pragma once

#include "state/exposed.h"
#include "state/optimizer_state.h"
#include "state/slices.h"

namespace covey {

/// The optimizer's state for the pieces that this rank owns.
class OwnedState final : public OptimizerState {
 public:
  OwnedState(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Arena& arena, const Pieces& pieces,
             net::Regions::Refresh refresh = {});

  [[nodiscard]] std::array<std::byte*, kStateSlots> of(const Piece& piece) const;

  void read(std::size_t parameter, std::size_t slot, std::span<std::byte> whole) const override;
  void write(std::size_t parameter, std::size_t slot, std::span<const std::byte> whole) override;
  [[nodiscard]] std::int64_t updates(std::size_t parameter) const override { return updates_.at(parameter); }
  void set_updates(std::size_t parameter, std::int64_t count) override { updates_.at(parameter) = count; }
  std::int64_t count_update(std::size_t parameter) { return ++updates_[parameter]; }
  /// Fetches this rank's pieces from the state of another plan.
  void take_over(const OwnedState& old, std::size_t parameter, std::size_t slot);
  /// Gives back the memory of all parameters up to and including `last`, once every rank has taken them over.
  void release_up_to(std::size_t last) const;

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
  std::vector<std::int64_t> updates_;
  const Pieces& pieces_;
  Exposed memory_;
};

}  // namespace covey
