#include "state/shards.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"
#include "base/digest.h"

namespace covey {

Shards::Shards(std::shared_ptr<Communicator> communicator, std::uint64_t id, const Arena& arena, const Pieces& pieces)
    : rank_(communicator->rank()),
      arena_(arena),
      pieces_(pieces),
      memory_(std::move(communicator), id,
              std::ranges::any_of(pieces.holdings, &Holding::is_split) ? pieces.owned_bytes[rank_] : 0),
      gathered_(arena.size()),
      checksums_(arena.size()) {
  for (std::size_t parameter = 0; parameter < arena.size(); ++parameter) {
    offsets_.push_back(pieces.first_of(parameter, rank_).owned_offset);
  }
}

Matrix Shards::of(std::size_t parameter) const {
  const Block block = pieces_.holdings[parameter].block(rank_);
  return {memory_.data() + offsets_[parameter], block.rows, block.columns, arena_.parameter(parameter).dtype};
}

Matrix Shards::whole_at(std::size_t parameter, const std::byte* data) const {
  return pieces_.holdings[parameter].whole(const_cast<std::byte*>(data), arena_.parameter(parameter).dtype);
}

std::optional<std::size_t> Shards::parameter_at(const std::byte* place) const {
  for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
    if (arena_.parameter(parameter).data == place && pieces_.holdings[parameter].is_split()) return parameter;
  }
  return std::nullopt;
}

void Shards::gather(std::size_t parameter) {
  if (gathered_.at(parameter) || !pieces_.holdings[parameter].is_split()) return;
  read(parameter, arena_.parameter(parameter).data);
  gathered_[parameter] = true;
  checksums_[parameter] = checksum(as_text(arena_.parameter(parameter).span()));
}

std::uint32_t Shards::take_edits() {
  std::uint32_t edits = 0;
  for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
    if (!gathered_[parameter]) continue;
    const std::uint32_t now = checksum(as_text(arena_.parameter(parameter).span()));
    if (std::exchange(checksums_[parameter], now).value_or(now) != now)
      edits = static_cast<std::uint32_t>(mix(edits, now));
  }
  return edits;
}

void Shards::read(std::size_t parameter, std::byte* whole) const {
  const Holding& holding = pieces_.holdings[parameter];
  if (gathered_[parameter]) {
    std::ranges::copy(arena_.parameter(parameter).span(), whole);
    return;
  }
  for (const int rank : holding.line) {
    memory_.read_block(rank, pieces_.first_of(parameter, rank).owned_offset, holding.block(rank),
                       whole_at(parameter, whole));
  }
}

void Shards::keep(std::size_t parameter, const std::byte* whole) {
  memory_.synchronise();
  whole_at(parameter, whole).copy_out(pieces_.holdings[parameter].block(rank_), of(parameter).data);
  memory_.synchronise();
  gathered_[parameter] = whole == arena_.parameter(parameter).data;
}

void Shards::settle(std::size_t parameter) {
  if (gathered_[parameter]) keep(parameter, arena_.parameter(parameter).data);
}

}  // namespace covey
