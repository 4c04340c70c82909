#pragma once

#include <span>
#include <string>
#include <vector>

#include "covey/buffer.h"

namespace covey {

/// A framework's tensor as the core sees it: dense, in any order of dimensions.
struct Tensor {
  std::string name;
  DType dtype = DType::float32;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;  ///< In elements; empty for row-major.
  std::byte* data = nullptr;
  bool is_boolean = false;  ///< Its `dtype` is then uint8. Only files tell the two apart.

  [[nodiscard]] std::size_t count() const;
  [[nodiscard]] std::size_t bytes() const { return count() * size_of(dtype); }
  [[nodiscard]] std::span<std::byte> span() const { return {data, bytes()}; }
  /// "float32 [3, 4]"
  [[nodiscard]] std::string type() const;
};

/// Points `tensors` at new `places`, because a framework may move a model's buffers.
void move_tensors(std::span<Tensor> tensors, std::span<const std::span<std::byte>> places);

/// Files hold elements in row-major order, whatever their order in memory.
void copy_to_row_major(const Tensor& tensor, std::byte* to);
void copy_from_row_major(const std::byte* from, const Tensor& tensor);

}  // namespace covey
