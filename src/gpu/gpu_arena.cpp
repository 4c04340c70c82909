#include "gpu/gpu_arena.h"

#include "base/bytes.h"
#include "base/elements.h"

namespace covey {

using gpu::Gpu;

namespace {

std::vector<std::size_t> padded_bytes(std::span<const Tensor> parameters) {
  std::vector<std::size_t> bytes;
  for (const Tensor& parameter : parameters) bytes.push_back(Arena::bytes_for({&parameter, 1}));
  return bytes;
}

}  // namespace

GpuArena::GpuArena(std::shared_ptr<Gpu> device, std::span<const Tensor> parameters, std::vector<bool> is_frozen,
                   bool resident, std::unique_ptr<gpu::Fabric> fabric)
    : gpu_(std::move(device)),
      resident_(resident),
      is_frozen_(std::move(is_frozen)),
      weights_(gpu_->allocate(Arena::bytes_for(parameters))),
      gradients_(*gpu_, padded_bytes(parameters), is_frozen_),
      is_copied_(parameters.size()),
      as_put_(*gpu_),
      as_found_(*gpu_),
      fabric_(std::move(fabric)) {
  for (const Tensor& parameter : parameters) dtypes_.push_back(parameter.dtype);
}

void GpuArena::attach(const Arena& host) {
  offsets_ = host.offsets();
  host_ = {host.memory(Arena::weights), host.memory(Arena::gradients)};
}

std::shared_ptr<std::byte> GpuArena::memory(Arena::Half half, std::size_t parameter) {
  if (half == Arena::gradients) return gradients_.of(parameter);
  return {weights_, weights_.get() + offsets_.at(parameter)};
}

std::byte* GpuArena::at(Arena::Half half, std::size_t parameter, std::size_t offset) {
  if (half == Arena::weights) return weights_.get() + offset;
  return gradients_.of(parameter).get() + (offset - offsets_[parameter]);
}

void GpuArena::copy(Arena::Half half, std::size_t parameter, bool upwards) {
  if (!resident_ && !pins_[half]) pins_[half] = gpu_->pin({host_[half]->data(), host_[half]->size()});
  const std::size_t offset = offsets_[parameter];
  std::byte* const on_host = host_[half]->data() + offset;
  std::byte* const on_gpu = at(half, parameter, offset);
  gpu_->copy(Gpu::side, upwards ? on_gpu : on_host, upwards ? on_host : on_gpu, offsets_[parameter + 1] - offset);
}

void GpuArena::unpin() {
  gpu_->finish(Gpu::side);
  pins_ = {};
}

void GpuArena::forget_copy(std::size_t parameter) {
  if (!is_copied_.at(parameter)) return;
  is_copied_[parameter] = false;
  std::erase_if(under_way_, [&](const Download& download) { return download.parameter == parameter; });
}

void GpuArena::scale_gradient(std::size_t parameter, double ratio) {
  forget_copy(parameter);
  std::byte* const gradient = gradients_.of(parameter).get();
  const std::array term = {gpu::Term{gradient, ratio}};
  jobs_.add(
      {gradient, (offsets_[parameter + 1] - offsets_[parameter]) / size_of(dtypes_[parameter]), dtypes_[parameter]},
      std::span(term).first(ratio == 0 ? 0 : 1));
  gpu_->launch(Gpu::caller, gpu::Kernel::combine, jobs_);
}

void GpuArena::stage_gradient(std::size_t parameter, std::function<void()> landed) {
  gpu_->follow_other(Gpu::side);
  copy(Arena::gradients, parameter, false);
  is_copied_[parameter] = true;
  under_way_.push_back({parameter, gpu_->mark(Gpu::side), std::move(landed)});
  land_gradients(false);
}

// The framework queues a pass much faster than the GPU runs it, so most land while step() waits here.
void GpuArena::land_gradients(bool waits) {
  for (; !under_way_.empty() && (waits || gpu_->is_done(under_way_.front().done)); under_way_.pop_front()) {
    gpu_->wait_for(under_way_.front().done);
    under_way_.front().landed();
  }
}

void GpuArena::fetch_gradients(const Chosen& exists) {
  gpu_->follow_other(Gpu::side);
  for (std::size_t parameter = 0; parameter < is_copied_.size(); ++parameter) {
    if (is_copied_[parameter] || !exists(parameter)) continue;
    copy(Arena::gradients, parameter, false);
    is_copied_[parameter] = true;
  }
  land_gradients(true);
}

void GpuArena::take_fingerprints(gpu::Tally& tally, Gpu::Lane lane) {
  for (std::size_t parameter = 0; parameter < dtypes_.size(); ++parameter) {
    jobs_.add({.count = (offsets_[parameter + 1] - offsets_[parameter]) / sizeof(std::uint32_t)},
              {{weights_.get() + offsets_[parameter]}});
  }
  tally.start(lane, gpu::Kernel::fingerprint, jobs_);
}

// It compares fingerprints, since version counters would miss a write through `.data`.
void GpuArena::fetch_weights() {
  if (resident_) {
    // It avoids the side lane, where gradients may be on their way.
    gpu_->finish(Gpu::caller);
    return gpu_->copy_now(host_[Arena::weights]->data(), weights_.get(), offsets_.back());
  }
  gpu_->follow_other(Gpu::side);
  take_fingerprints(as_found_, Gpu::side);
  const std::vector<gpu::Sums> before = as_put_.wait();
  const std::vector<gpu::Sums> now = as_found_.wait();
  for (std::size_t parameter = 0; parameter < now.size(); ++parameter) {
    if (now[parameter].whole != before[parameter].whole) copy(Arena::weights, parameter, false);
  }
}

void GpuArena::put(Arena::Half half, const Chosen& is_due) {
  if (resident_) {
    gpu_->finish(Gpu::caller);
    return gpu_->copy_now(weights_.get(), host_[Arena::weights]->data(), offsets_.back());
  }
  gpu_->follow_other(Gpu::side);
  for (std::size_t parameter = 0; parameter < dtypes_.size(); ++parameter) {
    if (is_due(parameter)) copy(half, parameter, true);
  }
  if (half == Arena::weights) take_fingerprints(as_put_, Gpu::side);
  gpu_->follow_other(Gpu::caller);
}

std::uint32_t GpuArena::hash_of_weights() {
  take_fingerprints(as_found_, Gpu::caller);
  std::uint64_t hash = 0;
  for (const gpu::Sums& sums : as_found_.wait()) hash = mix(hash, sums.whole);
  return static_cast<std::uint32_t>(hash);
}

}  // namespace covey
