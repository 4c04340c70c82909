#pragma once

#include "state/arena.h"

namespace covey {

/// Lets an adapter move its parameters into an arena's memory one at a time, so that the model is never held twice.
/// The adapter points a parameter at place(), calls move(), and lets go of the old values. It then describes the
/// parameters anew, with memory() as the model's `shared_weights`.
class WeightsMover {
 public:
  explicit WeightsMover(std::vector<Tensor> parameters);

  /// The pointer keeps the memory alive.
  [[nodiscard]] std::shared_ptr<std::byte> place(std::size_t parameter) const;
  [[nodiscard]] std::size_t bytes(std::size_t parameter) const { return originals_.at(parameter).bytes(); }
  /// With `discards`, the old values' pages go back to the kernel as they are copied. Nothing else may refer to them.
  void move(std::size_t parameter, bool discards) const;
  [[nodiscard]] const std::shared_ptr<net::Memory>& memory() const { return memory_; }

 private:
  std::vector<Tensor> originals_;
  std::shared_ptr<net::Memory> memory_;
  Arena arena_;
};

}  // namespace covey
