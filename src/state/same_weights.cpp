#include "state/same_weights.h"

#include "base/bytes.h"
#include "base/digest.h"

namespace covey {

void take_weights_of_rank_zero(const Group& group, const Arena& arena,
                               const std::function<bool(std::size_t)>& includes) {
  if (group.size() == 1) return;
  const std::size_t count = arena.size();
  std::vector<std::uint32_t> own(count);
  for (std::size_t parameter = 0; parameter < count; ++parameter) {
    if (!includes || includes(parameter)) own[parameter] = checksum(as_text(arena.parameter(parameter).span()));
  }
  std::vector<std::uint32_t> all(count * group.size());
  group.all_gather(own, all);
  std::vector<bool> differs(count);
  for (std::size_t index = count; index < all.size(); ++index) {
    if (all[index] != all[index % count]) differs[index % count] = true;
  }
  for (std::size_t first = 0, end = 0; first < count; first = ++end) {
    while (end < count && differs[end]) ++end;
    const std::size_t offset = arena.offsets()[first];
    if (end > first) group.broadcast(std::span(arena.data(Arena::weights) + offset, arena.offsets()[end] - offset));
  }
}

}  // namespace covey
