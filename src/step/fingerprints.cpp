#include "step/fingerprints.h"

#include "base/bytes.h"
#include "base/elements.h"

namespace covey {

void Fingerprints::take_all() {
  for (std::size_t parameter = 0; parameter < prints_.size(); ++parameter) take(parameter);
}

bool Fingerprints::any_changed() const {
  for (std::size_t parameter = 0; parameter < prints_.size(); ++parameter) {
    if (has_changed(parameter)) return true;
  }
  return false;
}

std::uint64_t Fingerprints::of(std::size_t parameter) const {
  const auto& offsets = arena_.offsets();
  return of({arena_.data(Arena::weights) + offsets[parameter], offsets[parameter + 1] - offsets[parameter]});
}

// Fletcher's two sums, in lanes that the compiler vectorises: a CRC would take several times as long.
std::uint64_t Fingerprints::of(std::span<const std::byte> bytes) {
  constexpr std::size_t kLanes = kCacheLine / sizeof(std::uint64_t);
  std::array<std::uint64_t, kLanes> sums{};
  std::array<std::uint64_t, kLanes> sums_of_sums{};
  for (std::size_t at = 0; at < bytes.size(); at += kCacheLine) {
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      std::uint64_t word = 0;
      std::memcpy(&word, &bytes[at + lane * sizeof word], sizeof word);
      sums_of_sums[lane] += sums[lane] += word ^ (word >> 29U);  // The shift keeps top bits from cancelling.
    }
  }
  std::uint64_t print = 0;
  for (std::size_t lane = 0; lane < kLanes; ++lane) print = mix(mix(print, sums[lane]), sums_of_sums[lane]);
  return print;
}

}  // namespace covey
