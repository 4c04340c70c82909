#include "strategy/buffers.h"

#include <algorithm>
#include <cstring>

#include "base/elements.h"

namespace covey {
namespace {

std::size_t padded(const Tensor& tensor) { return round_up(tensor.bytes(), kCacheLine); }

}  // namespace

Buffers::Buffers(Group group, std::vector<Tensor> tensors)
    : group_(std::move(group)), tensors_(std::move(tensors)), agreed_(tensors_.size()) {
  std::size_t bytes = 0;
  for (const Tensor& tensor : tensors_) {
    group_.broadcast(tensor.span());
    bytes += padded(tensor);
  }
  gathered_ = net::Memory::make_private(bytes * group_.size());
  remember();
}

void Buffers::let_go() {
  for (std::size_t index = 0; index < size(); ++index) tensors_[index].data = agreed_[index].data();
}

void Buffers::remember() {
  for (std::size_t index = 0; index < size() && group_.size() > 1; ++index) {
    agreed_[index].assign(tensors_[index].span().begin(), tensors_[index].span().end());
  }
}

void Buffers::find_changed(std::span<std::uint8_t> changed) const {
  for (std::size_t index = 0; index < size(); ++index) {
    const auto& agreed = agreed_[index];
    changed[index] = !agreed.empty() && std::memcmp(agreed.data(), tensors_[index].data, agreed.size()) != 0;
  }
}

void Buffers::merge(std::span<const std::span<const std::uint8_t>> changed, std::span<const double> weights) {
  const auto for_each_changed = [&](auto body) {
    std::size_t offset = 0;
    for (std::size_t index = 0; index < size(); ++index) {
      if (std::ranges::none_of(changed, [&](const auto& flags) { return flags[index] != 0; })) continue;
      body(index, offset);
      offset += padded(tensors_[index]);
    }
    return offset;
  };
  const std::size_t block = for_each_changed([](std::size_t, std::size_t) {});
  if (block == 0) return;
  std::byte* const own = gathered_->data() + group_.rank() * block;
  for_each_changed(
      [&](std::size_t index, std::size_t offset) { std::ranges::copy(tensors_[index].span(), own + offset); });
  group_.all_gather(std::span(own, block), std::span(gathered_->data(), block * group_.size()));

  for_each_changed([&](std::size_t index, std::size_t offset) {
    const Tensor& tensor = tensors_[index];
    terms_.clear();
    double total = 0;
    bool alike = true;  // Then the mean is that value exactly, infinities included.
    for (std::size_t rank = 0; rank < changed.size(); ++rank) {
      if (changed[rank][index] == 0 || weights[rank] == 0) continue;
      terms_.push_back({gathered_->data() + rank * block + offset, weights[rank]});
      total += weights[rank];
      alike = alike && std::memcmp(terms_.front().values, terms_.back().values, tensor.bytes()) == 0;
    }
    if (!terms_.empty()) {
      const bool averaged = !alike && is_float(tensor.dtype);
      const std::size_t count = padded(tensor) / size_of(tensor.dtype);
      if (averaged) {
        kernels::combine({.dtype = tensor.dtype, .count = count, .terms = terms_, .scale = 1 / total},
                         std::array{own + offset});
      }
      std::copy_n(averaged ? own + offset : terms_.front().values, tensor.bytes(), agreed_[index].begin());
    }
    if (tensor.data != agreed_[index].data()) std::ranges::copy(agreed_[index], tensor.data);
  });
}

}  // namespace covey
