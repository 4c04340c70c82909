#include "state/slices.h"

#include <algorithm>

#include "base/elements.h"
#include "kernels/update.h"

namespace covey {

SliceMap deal_slices(std::size_t bytes, std::span<const double> shares) {
  constexpr std::size_t kSlicesPerWorker = 16;
  constexpr std::size_t kMaxSliceBytes = 256 * kKiB;
  const std::size_t even = round_up(bytes / (kSlicesPerWorker * shares.size()), kCacheLine);
  SliceMap map{.slice_bytes = std::clamp(even, kCacheLine, kMaxSliceBytes)};
  // The next slice goes to whoever is furthest behind its share.
  std::vector<double> due(shares.size());
  for (std::size_t offset = 0; offset < bytes; offset += map.slice_bytes) {
    std::ranges::transform(due, shares, due.begin(), std::plus<>());
    const auto neediest = std::ranges::max_element(due);
    *neediest -= 1;
    map.slices.push_back({.owner = static_cast<int>(neediest - due.begin())});
  }
  return map;
}

Pieces::Pieces(const Arena& arena, const SliceMap& map, int workers)
    : of_parameter(arena.size()), owned_bytes(workers), state_bytes(workers) {
  for (std::size_t index = 0; index < arena.size(); ++index) {
    const DType dtype = arena.parameter(index).dtype;
    const std::size_t end = arena.offsets()[index + 1];
    for (std::size_t offset = arena.offsets()[index]; offset < end;) {
      const std::size_t slice = offset / map.slice_bytes;
      const int owner = map.slices[slice].owner;
      const std::size_t bytes = std::min(end, (slice + 1) * map.slice_bytes) - offset;
      of_parameter[index].push_back({owner, offset, bytes, owned_bytes[owner], state_bytes[owner]});
      owned_bytes[owner] += bytes;
      state_bytes[owner] += bytes / size_of(dtype) * size_of(kernels::state_dtype(dtype));
      offset += bytes;
    }
  }
}

}  // namespace covey
