#include "gpu/parameter_memory.h"

namespace covey::gpu {

ParameterMemory::ParameterMemory(const Gpu& gpu, std::vector<std::size_t> bytes, std::vector<bool> is_frozen)
    : gpu_(&gpu), bytes_(std::move(bytes)), is_frozen_(std::move(is_frozen)), rooms_(bytes_.size()) {}

const std::shared_ptr<std::byte>& ParameterMemory::of(std::size_t parameter) {
  if (rooms_.at(parameter)) return rooms_[parameter];
  if (is_frozen_[parameter]) return rooms_[parameter] = gpu_->allocate(bytes_[parameter]);
  std::size_t total = 0;
  for (std::size_t index = 0; index < bytes_.size(); ++index) total += is_frozen_[index] ? 0 : bytes_[index];
  const std::shared_ptr<std::byte> block = gpu_->allocate(total);
  for (std::size_t index = 0, offset = 0; index < bytes_.size(); ++index) {
    if (is_frozen_[index]) continue;
    rooms_[index] = {block, block.get() + offset};
    offset += bytes_[index];
  }
  return rooms_[parameter];
}

}  // namespace covey::gpu
