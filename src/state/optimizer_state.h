#pragma once

#include "base/elements.h"
#include "kernels/update.h"
#include "state/arena.h"

namespace covey {

/// An optimizer's state, wherever it is kept. Between steps any rank can read all of it alone. Every rank must make the
/// same changes.
class OptimizerState {
 public:
  explicit OptimizerState(const Arena& arena) : arena_(arena) {}
  virtual ~OptimizerState() = default;

  [[nodiscard]] std::size_t size() const { return arena_.size(); }
  /// Returns the shape and type of one slot of a parameter's state, with `data` left null.
  [[nodiscard]] Tensor describe(std::size_t parameter) const;
  virtual void read(std::size_t parameter, std::size_t slot, std::span<std::byte> whole) const = 0;
  /// An empty `whole` stands for zeros.
  virtual void write(std::size_t parameter, std::size_t slot, std::span<const std::byte> whole) = 0;
  /// Returns how often a parameter was updated. Steps in which it had no gradient do not count.
  [[nodiscard]] virtual std::int64_t updates(std::size_t parameter) const = 0;
  virtual void set_updates(std::size_t parameter, std::int64_t count) = 0;

 protected:
  /// Pads each slot, because slots that are a multiple of 4 KiB apart compete for the same cache sets.
  static std::size_t slot_stride(std::size_t bytes) { return round_up(bytes, 4 * kKiB) + 17 * kCacheLine; }
  void check_fits(std::size_t parameter, std::size_t slot, std::size_t bytes) const;

  const Arena& arena_;
};

}  // namespace covey
