#pragma once

#include "gpu/gpu.h"

namespace covey::gpu {

/// Zeroed room on a GPU for something that each parameter may come to need, such as its gradient. Parameters that are
/// not frozen lie end to end in one block, which is allocated at the first use of any. A frozen one takes no memory
/// until its own first use, and then gets a block to itself.
class ParameterMemory {
 public:
  /// `bytes` and `is_frozen` have one entry for each parameter.
  ParameterMemory(const Gpu& gpu, std::vector<std::size_t> bytes, std::vector<bool> is_frozen);

  /// Allocates the parameter's memory on first use. Other threads may meanwhile use memory that is allocated already.
  const std::shared_ptr<std::byte>& of(std::size_t parameter);
  [[nodiscard]] bool has(std::size_t parameter) const { return rooms_[parameter] != nullptr; }
  [[nodiscard]] std::size_t bytes(std::size_t parameter) const { return bytes_[parameter]; }

 private:
  const Gpu* gpu_;
  std::vector<std::size_t> bytes_;
  std::vector<bool> is_frozen_;
  std::vector<std::shared_ptr<std::byte>> rooms_;
};

}  // namespace covey::gpu
