#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "base/text.h"

namespace covey {

static_assert(std::endian::native == std::endian::little, "the wire and file formats are little-endian");

/// Appends plain values to a message.
class Writer {
 public:
  template <class T>
    requires std::is_trivially_copyable_v<T>
  Writer& put(const T& value) {
    return put_raw(&value, sizeof value);
  }
  Writer& put_raw(const void* data, std::size_t size) {
    bytes_.append(static_cast<const char*>(data), size);
    return *this;
  }
  Writer& put_text(std::string_view text) {
    return put(static_cast<std::uint32_t>(text.size())).put_raw(text.data(), text.size());
  }
  [[nodiscard]] const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

/// Reads what a Writer wrote. Every length is checked against the bytes that are really there.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <class T>
    requires std::is_trivially_copyable_v<T>
  T get() {
    T value;
    get_raw(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }
  std::string_view get_raw(std::size_t size) {
    if (size > rest_.size()) fail("a message is cut short: ", size, " bytes announced, ", rest_.size(), " present");
    const auto bytes = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return bytes;
  }
  std::string get_text() { return std::string(get_raw(get<std::uint32_t>())); }
  [[nodiscard]] std::string_view rest() const { return rest_; }

 private:
  std::string_view rest_;
};

inline std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline bool all_zero(std::span<const std::byte> bytes) {
  return bytes.empty() || (bytes[0] == std::byte{} && std::memcmp(bytes.data(), &bytes[0] + 1, bytes.size() - 1) == 0);
}

/// SplitMix64's finaliser over both arguments. For identifiers and shuffles, not for secrets.
constexpr std::uint64_t mix(std::uint64_t seed, std::uint64_t value) {
  std::uint64_t bits = (std::rotl(seed, 23) ^ value) + 0x9e3779b97f4a7c15ULL * (seed + 1);
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31U);
}

}  // namespace covey
