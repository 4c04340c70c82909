#include "strategy/gpu_state.h"

namespace covey {

using gpu::Gpu;

struct GpuState::Slots {
  void fetch(std::size_t offset, std::span<std::byte> into) {
    const std::scoped_lock lock(mutex);
    const std::size_t slot = offset / stride;
    const std::size_t within = offset % stride;
    if (slot < kStateSlots && memory[slot])
      gpu->copy_now(into.data(), memory[slot].get() + within, std::min(into.size(), stride - within), updated);
  }

  std::shared_ptr<Gpu> gpu;
  std::size_t stride = 0;
  std::mutex mutex;
  std::array<std::shared_ptr<std::byte>, kStateSlots> memory;
  Gpu::Mark updated;
};

GpuState::GpuState(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Arena& arena,
                   const Pieces& pieces, std::shared_ptr<Gpu> gpu)
    : OptimizerState(arena),
      rank_(communicator->rank()),
      pieces_(pieces),
      slots_(new Slots{std::move(gpu), slot_stride(pieces.state_bytes[rank_])}),
      on_host_(std::move(communicator), id, arena, pieces, std::bind_front(&Slots::fetch, slots_)) {}

std::byte* GpuState::of(const Piece& piece, std::size_t slot) {
  if (!slots_->memory[slot]) {
    auto memory = slots_->gpu->allocate(slots_->stride);
    const std::scoped_lock lock(slots_->mutex);
    slots_->memory[slot] = std::move(memory);
  }
  return slots_->memory[slot].get() + piece.state_offset;
}

void GpuState::note_update() {
  const std::scoped_lock lock(slots_->mutex);
  slots_->updated = slots_->gpu->mark(Gpu::side);
}

void GpuState::read(std::size_t parameter, std::size_t slot, std::span<std::byte> whole) const {
  slots_->gpu->finish(Gpu::caller);  // With every owner's new weights here, each has queued its update.
  on_host_.read(parameter, slot, whole);
}

void GpuState::write(std::size_t parameter, std::size_t slot, std::span<const std::byte> whole) {
  on_host_.write(parameter, slot, whole);
  if (whole.empty() && !slots_->memory[slot]) return;
  const std::size_t widening = size_of(describe(parameter).dtype) / size_of(arena_.parameter(parameter).dtype);
  for (const Piece& piece : pieces_.of_parameter[parameter]) {
    if (piece.owner == rank_)
      slots_->gpu->copy_now(of(piece, slot), on_host_.of(piece)[slot], piece.bytes * widening, slots_->updated);
  }
}

}  // namespace covey
