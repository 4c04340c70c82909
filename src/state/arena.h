#pragma once

#include <memory>
#include <vector>

#include "net/memory.h"
#include "state/tensor.h"

namespace covey {

/// A model's weights in one flat, shareable memory and its gradients in another of the same layout. Each parameter
/// begins on a cache line, and the gaps hold zeros.
class Arena {
 public:
  enum Half : std::uint8_t { weights, gradients };

  /// Copies in the parameters that have `data`. The framework then points its tensors at the arena. If `shared_weights`
  /// is given, the arena uses that other arena's memory and keeps its values.
  explicit Arena(std::vector<Tensor> parameters, const std::shared_ptr<net::Memory>& shared_weights = {},
                 const std::shared_ptr<net::Memory>& shared_gradients = {}, std::vector<bool> is_frozen = {});

  static std::size_t bytes_for(std::span<const Tensor> parameters);
  [[nodiscard]] std::size_t size() const { return parameters_.size(); }
  [[nodiscard]] std::size_t bytes() const { return offsets_.back(); }
  /// The result's `data` points at the weights in the arena.
  [[nodiscard]] const Tensor& parameter(std::size_t index) const { return parameters_.at(index); }
  [[nodiscard]] std::byte* gradient(std::size_t index) const { return data(gradients) + offsets_.at(index); }
  /// Returns the offset of each parameter, followed by the arena's size.
  [[nodiscard]] const std::vector<std::size_t>& offsets() const { return offsets_; }
  [[nodiscard]] const std::shared_ptr<net::Memory>& memory(Half half) const {
    return half == weights ? weights_ : gradients_;
  }
  [[nodiscard]] std::byte* data(Half half) const { return memory(half)->data(); }
  /// Whether the parameter was frozen at the start. It may still train later.
  [[nodiscard]] bool is_frozen(std::size_t index) const { return is_frozen_.at(index); }
  /// Whether so much is frozen that memory for gradients or optimizer state will be touched only here and there.
  [[nodiscard]] bool is_sparse() const { return is_sparse_; }

 private:
  std::vector<Tensor> parameters_;
  std::vector<bool> is_frozen_;
  bool is_sparse_ = false;
  std::vector<std::size_t> offsets_;
  std::shared_ptr<net::Memory> weights_;
  std::shared_ptr<net::Memory> gradients_;
};

void refuse_aliases(std::span<const Tensor> parameters);

}  // namespace covey
