#include "gpu_step/gpu_buffers.h"

#include <algorithm>
#include <cstring>

#include "base/elements.h"
#include "state/arena.h"

namespace covey {

using gpu::Gpu;

GpuBuffers::GpuBuffers(Gpu& gpu, std::vector<Tensor> tensors)
    : gpu_(gpu), tensors_(std::move(tensors)), copies_(tensors_), as_fetched_(Arena::bytes_for(tensors_)) {
  if (tensors_.empty()) return;
  memory_ = gpu.allocate(as_fetched_.size(), gpu::Driver::Place::pinned);
  for (std::size_t offset = 0; Tensor& copy : copies_) {
    copy.data = memory_.get() + offset;
    offset += round_up(copy.bytes(), kCacheLine);
  }
  fetch();
}

std::byte* GpuBuffers::copy_of(const std::byte* place) const {
  const auto found = std::ranges::find(tensors_, place, &Tensor::data);
  return found == tensors_.end() ? nullptr : copies_[found - tensors_.begin()].data;
}

void GpuBuffers::fetch() {
  if (tensors_.empty()) return;
  for (std::size_t index = 0; index < tensors_.size(); ++index)
    gpu_.copy(Gpu::caller, copies_[index].data, tensors_[index].data, tensors_[index].bytes());
  gpu_.finish(Gpu::caller);
  std::copy_n(memory_.get(), as_fetched_.size(), as_fetched_.begin());
}

void GpuBuffers::put_changed() {
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    const Tensor& copy = copies_[index];
    if (copy.bytes() > 0 && std::memcmp(copy.data, &as_fetched_[copy.data - memory_.get()], copy.bytes()) != 0)
      gpu_.copy(Gpu::caller, tensors_[index].data, copy.data, copy.bytes());
  }
}

}  // namespace covey
