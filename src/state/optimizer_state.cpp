#include "state/optimizer_state.h"

#include <algorithm>

#include "base/text.h"
#include "kernels/update.h"

namespace covey {
namespace {

// Slots that lay a multiple of 4 KiB apart would compete for the same cache sets.
std::size_t slot_stride(std::size_t bytes) { return round_up(bytes, 4 * kKiB) + 17 * kCacheLine; }

}  // namespace

OptimizerState::OptimizerState(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Arena& arena,
                               const Pieces& pieces)
    : updates(arena.size()),
      communicator_(std::move(communicator)),
      id_(id),
      arena_(arena),
      pieces_(pieces),
      memory_(net::Memory::make_private(kStateSlots * slot_stride(pieces.state_bytes[communicator_->rank()]))) {
  communicator_->engine().regions().expose(id_, memory_, communicator_->members());
}

OptimizerState::~OptimizerState() {
  if (!communicator_->engine().is_forked_copy()) communicator_->engine().regions().release(id_);
}

std::size_t OptimizerState::place(const Piece& piece, std::size_t slot) const {
  return slot * slot_stride(pieces_.state_bytes[piece.owner]) + piece.state_offset;
}

std::array<std::byte*, kStateSlots> OptimizerState::of(const Piece& piece) const {
  std::array<std::byte*, kStateSlots> slots{};
  for (std::size_t slot = 0; slot < kStateSlots; ++slot) slots[slot] = memory_->data() + place(piece, slot);
  return slots;
}

Tensor OptimizerState::describe(std::size_t parameter) const {
  Tensor whole = arena_.parameter(parameter);
  whole.dtype = kernels::state_dtype(whole.dtype);
  whole.data = nullptr;
  return whole;
}

std::vector<OptimizerState::Run> OptimizerState::runs(std::size_t parameter, std::size_t slot,
                                                      std::size_t whole_bytes) const {
  const Tensor whole = describe(parameter);
  if (slot >= kStateSlots || whole_bytes != whole.bytes()) fail("the state of ", whole.name, " must be ", whole.type());
  const std::size_t widening = size_of(whole.dtype) / size_of(arena_.parameter(parameter).dtype);
  std::vector<Run> result;
  for (const Piece& piece : pieces_.of_parameter[parameter]) {
    const std::size_t begin = (piece.offset - arena_.offsets()[parameter]) * widening;
    result.push_back({piece.owner, begin, place(piece, slot), std::min(piece.bytes * widening, whole_bytes - begin)});
  }
  return result;
}

void OptimizerState::read(std::size_t parameter, std::size_t slot, std::span<std::byte> whole) const {
  for (const Run& run : runs(parameter, slot, whole.size())) {
    const auto into = whole.subspan(run.in_whole, run.bytes);
    if (run.owner == communicator_->rank()) {
      std::copy_n(memory_->data() + run.in_state, run.bytes, into.begin());
    } else {
      communicator_->engine().regions().read(communicator_->job_rank(run.owner), id_, run.in_state, into);
    }
  }
}

void OptimizerState::write(std::size_t parameter, std::size_t slot, std::span<const std::byte> whole) {
  communicator_->engine().regions().synchronise();
  for (const Run& run : runs(parameter, slot, whole.empty() ? describe(parameter).bytes() : whole.size())) {
    if (run.owner != communicator_->rank()) continue;
    const std::span state(memory_->data() + run.in_state, run.bytes);
    if (!whole.empty()) {
      std::ranges::copy(whole.subspan(run.in_whole, run.bytes), state.begin());
    } else if (std::ranges::any_of(state, [](std::byte value) { return value != std::byte{}; })) {
      std::ranges::fill(state, std::byte{});  // Only then, so that pages never written stay free.
    }
  }
  communicator_->engine().regions().synchronise();
}

}  // namespace covey
