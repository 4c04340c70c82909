#pragma once

#include "gpu/parameter_memory.h"
#include "state/owned_state.h"

namespace covey {

/// The optimizer's state for the pieces that this rank owns, on its GPU. A slot takes memory from its first use,
/// and none for a frozen parameter until that is updated.
class GpuState final : public OptimizerState {
 public:
  GpuState(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Arena& arena, const Pieces& pieces,
           std::shared_ptr<gpu::Gpu> gpu, const std::vector<bool>& is_frozen);

  std::byte* of(std::size_t parameter, const Piece& piece, std::size_t slot);
  std::int64_t count_update(std::size_t parameter) { return on_host_.count_update(parameter); }
  /// Makes later reads of the state wait for the work that is queued on the side lane.
  void note_update();

  void read(std::size_t parameter, std::size_t slot, std::span<std::byte> whole) const override;
  void write(std::size_t parameter, std::size_t slot, std::span<const std::byte> whole) override;
  [[nodiscard]] std::int64_t updates(std::size_t parameter) const override { return on_host_.updates(parameter); }
  void set_updates(std::size_t parameter, std::int64_t count) override { on_host_.set_updates(parameter, count); }

 private:
  struct Slots;

  int rank_;
  const Pieces& pieces_;
  std::shared_ptr<Slots> slots_;  // Other ranks may read them after this has gone.
  OwnedState on_host_;            // State is fetched into this copy before it is read.
};

}  // namespace covey
