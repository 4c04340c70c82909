#include "gpu_step/gpu_state.h"

namespace covey {

using gpu::Gpu;

struct GpuState::Slots {
  Slots(std::shared_ptr<Gpu> device, const Pieces& pieces, int rank, const std::vector<bool>& is_frozen)
      : gpu(std::move(device)), stride(slot_stride(pieces.state_bytes[rank])) {
    const std::size_t parameters = pieces.of_parameter.size();
    borders.assign(parameters + 1, pieces.state_bytes[rank]);
    std::vector<std::size_t> bytes(parameters);
    for (std::size_t parameter = parameters; parameter-- > 0;) {
      const Piece first = pieces.first_of(parameter, rank);
      borders[parameter] = first.bytes > 0 ? first.state_offset : borders[parameter + 1];
      bytes[parameter] = borders[parameter + 1] - borders[parameter];
    }
    memory.assign(kStateSlots, {*gpu, bytes, is_frozen});
    for (auto& of_slot : places) of_slot.resize(parameters);
  }

  // A read never reaches past one parameter's state.
  void fetch(std::size_t offset, std::span<std::byte> into) {
    const std::scoped_lock lock(mutex);
    const std::size_t slot = offset / stride;
    const std::size_t within = offset % stride;
    const std::size_t parameter = std::ranges::upper_bound(borders, within) - borders.begin() - 1;
    if (slot >= kStateSlots || within >= borders.back() || places[slot][parameter] == nullptr) return;
    gpu->copy_now(into.data(), places[slot][parameter] + (within - borders[parameter]),
                  std::min(into.size(), borders[parameter + 1] - within), updated);
  }

  std::shared_ptr<Gpu> gpu;
  std::size_t stride;
  std::vector<std::size_t> borders;  // Where each parameter's state begins in a slot on the host, and then the end.
  std::vector<gpu::ParameterMemory> memory;  // By slot.
  std::mutex mutex;                          // It guards the rest, which other ranks' reads use.
  std::array<std::vector<std::byte*>, kStateSlots> places;
  Gpu::Mark updated;
};

GpuState::GpuState(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Arena& arena,
                   const Pieces& pieces, std::shared_ptr<Gpu> gpu, const std::vector<bool>& is_frozen)
    : OptimizerState(arena),
      rank_(communicator->rank()),
      pieces_(pieces),
      slots_(std::make_shared<Slots>(std::move(gpu), pieces, rank_, is_frozen)),
      on_host_(std::move(communicator), id, arena, pieces, std::bind_front(&Slots::fetch, slots_)) {}

std::byte* GpuState::of(std::size_t parameter, const Piece& piece, std::size_t slot) {
  std::byte*& place = slots_->places[slot][parameter];
  if (place == nullptr) {
    std::byte* const room = slots_->memory[slot].of(parameter).get();
    const std::scoped_lock lock(slots_->mutex);
    place = room;
  }
  return place + (piece.state_offset - slots_->borders[parameter]);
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
  if (whole.empty() && slots_->places[slot][parameter] == nullptr) return;
  const std::size_t widening = size_of(describe(parameter).dtype) / size_of(arena_.parameter(parameter).dtype);
  for (const Piece& piece : pieces_.of_parameter[parameter]) {
    if (piece.owner == rank_)
      slots_->gpu->copy_now(of(parameter, piece, slot), on_host_.of(piece)[slot], piece.bytes * widening,
                            slots_->updated);
  }
}

}  // namespace covey
