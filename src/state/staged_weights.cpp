#include "state/staged_weights.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"
#include "base/digest.h"

namespace covey {

StagedWeights::StagedWeights(const std::shared_ptr<Communicator>& communicator, std::uint64_t id, const Arena& arena,
                             const Pieces& pieces)
    : rank_(communicator->rank()),
      arena_(arena),
      pieces_(pieces),
      weights_(communicator, mix(id, 0), arena.memory(Arena::weights)),
      originals_(communicator, mix(id, 1), arena.bytes() + arena.size()),
      entries_(arena.size()) {}

std::optional<std::size_t> StagedWeights::parameter_at(const std::byte* place) const {
  for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
    const Tensor& tensor = arena_.parameter(parameter);
    if (tensor.data == place && tensor.count() > 0 && pieces_.holdings[parameter].is_staged()) return parameter;
  }
  return std::nullopt;
}

void StagedWeights::read(std::size_t parameter, std::byte* whole) const {
  const Tensor& tensor = arena_.parameter(parameter);
  if (entries_[parameter].is_current) {
    std::ranges::copy(tensor.span(), whole);
    return;
  }
  const int holder = pieces_.holdings[parameter].line.at(0);
  const std::size_t offset = arena_.offsets()[parameter];
  const auto is_set_aside = [&] {
    std::byte flag{};
    originals_.read(holder, flag_offset(parameter), {&flag, 1});
    return flag != std::byte{};
  };
  // The holder raises the flag before an edit begins, so the values are good if it is still down afterwards.
  if (!is_set_aside()) {
    weights_.read(holder, offset, {whole, tensor.bytes()});
    if (!is_set_aside()) return;
  }
  originals_.read(holder, offset, {whole, tensor.bytes()});
}

bool StagedWeights::fetch(std::size_t parameter) {
  if (entries_.at(parameter).is_current) return false;
  read(parameter, arena_.parameter(parameter).data);
  entries_[parameter].is_current = true;
  return true;
}

bool StagedWeights::lend(std::size_t parameter) {
  if (entries_.at(parameter).lent_as || !pieces_.holdings[parameter].is_staged()) return false;
  const bool has_fetched = fetch(parameter);
  const std::span<std::byte> values = arena_.parameter(parameter).span();
  entries_[parameter].lent_as = checksum(as_text(values));
  if (holds(parameter)) {
    std::ranges::copy(values, originals_.data() + arena_.offsets()[parameter]);
    mark_set_aside(parameter, true);
  }
  return has_fetched;
}

void StagedWeights::mark_set_aside(std::size_t parameter, bool is_set_aside) {
  originals_.synchronise();
  originals_.data()[flag_offset(parameter)] = static_cast<std::byte>(is_set_aside);
  originals_.synchronise();
}

void StagedWeights::keep(std::size_t parameter, const std::byte* whole) {
  Entry& entry = entries_[parameter];
  if (std::exchange(entry.lent_as, std::nullopt)) mark_set_aside(parameter, false);
  entry.is_current = !entry.is_released;
  const Tensor& tensor = arena_.parameter(parameter);
  if (entry.is_current) std::copy_n(whole, tensor.bytes(), tensor.data);
  weights_.synchronise();
}

void StagedWeights::outdate(std::size_t parameter) {
  if (!holds(parameter) && pieces_.holdings[parameter].is_staged()) entries_[parameter].is_current = false;
}

void StagedWeights::release(std::size_t parameter) {
  if (holds(parameter) || !pieces_.holdings.at(parameter).is_staged()) return;
  entries_[parameter] = {.is_current = false, .is_released = true};
  arena_.memory(Arena::weights)->release(arena_.offsets()[parameter], arena_.parameter(parameter).bytes());
}

std::uint32_t StagedWeights::take_edits() {
  std::uint32_t edits = 0;
  for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
    std::optional<std::uint32_t>& lent_as = entries_[parameter].lent_as;
    if (!lent_as) continue;
    const std::uint32_t now = checksum(as_text(arena_.parameter(parameter).span()));
    if (std::exchange(*lent_as, now) != now) edits = static_cast<std::uint32_t>(mix(edits, now));
  }
  return edits;
}

void StagedWeights::take_back() {
  for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
    if (std::exchange(entries_[parameter].lent_as, std::nullopt)) mark_set_aside(parameter, false);
    if (entries_[parameter].is_released && entries_[parameter].is_current) release(parameter);
  }
}

}  // namespace covey
