#include "state/owned_state.h"

#include <algorithm>

#include "base/bytes.h"
#include "kernels/update.h"

namespace covey {

OwnedState::OwnedState(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Arena& arena,
                       const Pieces& pieces, net::Regions::Refresh refresh)
    : OptimizerState(arena),
      rank_(communicator->rank()),
      updates_(arena.size()),
      pieces_(pieces),
      memory_(std::move(communicator), id,
              net::Memory::make_private(kStateSlots * slot_stride(pieces.state_bytes[rank_]), pieces.is_sparse),
              std::move(refresh)) {}

std::size_t OwnedState::place(const Piece& piece, std::size_t slot) const {
  return slot * slot_stride(pieces_.state_bytes[piece.owner]) + piece.state_offset;
}

std::array<std::byte*, kStateSlots> OwnedState::of(const Piece& piece) const {
  std::array<std::byte*, kStateSlots> slots{};
  for (std::size_t slot = 0; slot < kStateSlots; ++slot) slots[slot] = memory_.data() + place(piece, slot);
  return slots;
}

Matrix OwnedState::as_whole(std::size_t parameter, std::size_t slot, std::span<const std::byte> bytes) const {
  check_fits(parameter, slot, bytes.size());
  return pieces_.holdings[parameter].whole(const_cast<std::byte*>(bytes.data()), describe(parameter).dtype);
}

// Returns the byte ranges that together cover a replicated parameter.
std::vector<OwnedState::Run> OwnedState::runs(std::size_t parameter, std::size_t slot) const {
  const Tensor whole = describe(parameter);
  const std::size_t widening = size_of(whole.dtype) / size_of(arena_.parameter(parameter).dtype);
  std::vector<Run> result;
  for (const Piece& piece : pieces_.of_parameter[parameter]) {
    if (pieces_.holdings[parameter].kind == Holding::Kind::mirrored && piece.owner != rank_) continue;
    const std::size_t begin = (piece.offset - arena_.offsets()[parameter]) * widening;
    result.push_back({piece.owner, begin, place(piece, slot), std::min(piece.bytes * widening, whole.bytes() - begin)});
  }
  return result;
}

void OwnedState::read(std::size_t parameter, std::size_t slot, std::span<std::byte> whole) const {
  const Matrix matrix = as_whole(parameter, slot, whole);
  const Holding& holding = pieces_.holdings[parameter];
  for (const int rank : holding.line) {
    memory_.read_block(rank, place(pieces_.first_of(parameter, rank), slot), holding.block(rank), matrix);
  }
  if (!holding.is_replicated()) return;
  for (const Run& run : runs(parameter, slot))
    memory_.read(run.owner, run.in_state, whole.subspan(run.in_whole, run.bytes));
}

void OwnedState::write(std::size_t parameter, std::size_t slot, std::span<const std::byte> whole) {
  const Holding& holding = pieces_.holdings[parameter];
  memory_.synchronise();
  if (whole.empty()) {
    const std::size_t widening = size_of(describe(parameter).dtype) / size_of(arena_.parameter(parameter).dtype);
    for (const Piece& piece : pieces_.of_parameter[parameter]) {
      if (piece.owner != rank_) continue;
      const std::span state(of(piece).at(slot), piece.bytes * widening);
      // The test keeps pages that were never written from being allocated.
      if (!all_zero(state)) std::ranges::fill(state, std::byte{});
    }
  } else if (const Matrix matrix = as_whole(parameter, slot, whole); !holding.is_replicated()) {
    matrix.copy_out(holding.block(rank_), of(pieces_.first_of(parameter, rank_))[slot]);
  } else {
    for (const Run& run : runs(parameter, slot)) {
      if (run.owner == rank_) std::ranges::copy(whole.subspan(run.in_whole, run.bytes), memory_.data() + run.in_state);
    }
  }
  memory_.synchronise();
}

void OwnedState::take_over(const OwnedState& old, std::size_t parameter, std::size_t slot) {
  if (!pieces_.holdings[parameter].is_held_by(rank_)) return;
  if (!pieces_.holdings[parameter].is_replicated() || !old.pieces_.holdings[parameter].is_replicated()) {
    std::vector<std::byte> whole(describe(parameter).bytes());
    old.read(parameter, slot, whole);
    return write(parameter, slot, whole);
  }
  const std::vector<Run> sources = old.runs(parameter, slot);
  for (const Run& to : runs(parameter, slot)) {
    if (to.owner != rank_) continue;
    for (const Run& from : sources) {
      const std::size_t first = std::max(to.in_whole, from.in_whole);
      const std::size_t end = std::min(to.in_whole + to.bytes, from.in_whole + from.bytes);
      if (first >= end) continue;
      old.memory_.read(from.owner, from.in_state + first - from.in_whole,
                       {memory_.data() + to.in_state + first - to.in_whole, end - first});
    }
  }
  memory_.synchronise();
}

void OwnedState::release_up_to(std::size_t last) const {
  std::size_t end = pieces_.state_bytes[rank_];
  for (std::size_t later = last + 1; later < size(); ++later) {
    if (const Piece first = pieces_.first_of(later, rank_); first.bytes > 0) end = std::min(end, first.state_offset);
  }
  for (std::size_t slot = 0; slot < kStateSlots; ++slot)
    net::discard_pages({memory_.data() + place({.owner = rank_}, slot), end});
}

}  // namespace covey
