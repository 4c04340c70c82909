#pragma once

#include "state/arena.h"

namespace covey {

/// Notices weights that something other than Covey has changed, at the cost of reading them once.
class Fingerprints {
 public:
  explicit Fingerprints(const Arena& arena) : arena_(arena), prints_(arena.size()) {}

  void take(std::size_t parameter) { prints_[parameter] = of(parameter); }
  void take_all();
  [[nodiscard]] bool has_changed(std::size_t parameter) const { return prints_[parameter] != of(parameter); }
  [[nodiscard]] bool any_changed() const;

  /// `bytes` must be a whole number of cache lines.
  static std::uint64_t of(std::span<const std::byte> bytes);

 private:
  [[nodiscard]] std::uint64_t of(std::size_t parameter) const;

  const Arena& arena_;
  std::vector<std::uint64_t> prints_;
};

}  // namespace covey
