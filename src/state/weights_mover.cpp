#include "state/weights_mover.h"

#include <algorithm>

#include "base/elements.h"

namespace covey {

WeightsMover::WeightsMover(std::vector<Tensor> parameters)
    : originals_(std::move(parameters)),
      memory_(net::Memory::make_shared(Arena::bytes_for(originals_))),
      arena_(originals_, memory_) {
  refuse_aliases(originals_);
}

std::shared_ptr<std::byte> WeightsMover::place(std::size_t parameter) const {
  return {memory_, arena_.parameter(parameter).data};
}

void WeightsMover::move(std::size_t parameter, bool discards) const {
  const std::span<std::byte> values = originals_.at(parameter).span();
  for (std::size_t first = 0; first < values.size(); first += 4 * kMiB) {
    const std::span<std::byte> part = values.subspan(first, std::min(4 * kMiB, values.size() - first));
    std::ranges::copy(part, arena_.parameter(parameter).data + first);
    if (discards) net::discard_pages(part);
  }
}

}  // namespace covey
