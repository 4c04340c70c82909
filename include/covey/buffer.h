#pragma once

#include <cstddef>
#include <cstdint>
#include <ranges>
#include <string_view>
#include <type_traits>

namespace covey {

enum class DType : std::uint8_t {
  float32,
  float64,
  float16,
  bfloat16,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64
};

enum class Op : std::uint8_t { sum, mean, min, max };

std::size_t size_of(DType dtype);
std::string_view name_of(DType dtype);
std::string_view name_of(Op op);
DType parse_dtype(std::string_view name);
Op parse_op(std::string_view name);
constexpr bool is_float(DType dtype) { return dtype <= DType::bfloat16; }

template <class T>
  requires std::is_arithmetic_v<T> || std::is_same_v<T, std::byte>
constexpr DType dtype_of() {
  if constexpr (std::is_floating_point_v<T>) {
    static_assert(sizeof(T) <= 8, "long double is not an element type");
    return sizeof(T) == 4 ? DType::float32 : DType::float64;
  } else {
    constexpr int width = (sizeof(T) > 1) + (sizeof(T) > 2) + (sizeof(T) > 4);
    return static_cast<DType>(static_cast<int>(std::is_signed_v<T> ? DType::int8 : DType::uint8) + width);
  }
}

struct Device {
  enum class Type : std::uint8_t { cpu, cuda };
  Type type = Type::cpu;
  int index = 0;
};

/// Marks the moment at which a producer has finished writing a buffer.
class Event {
 public:
  virtual ~Event() = default;
  virtual void wait() = 0;
};

/// A view of contiguous elements. It owns nothing: the memory must outlive the call that it is given to.
struct Buffer {
  void* data = nullptr;
  std::size_t count = 0;
  DType dtype = DType::uint8;
  Device device;
  Event* ready = nullptr;

  Buffer() = default;
  Buffer(const void* first, std::size_t elements, DType type)
      : data(const_cast<void*>(first)), count(elements), dtype(type) {}

  template <std::ranges::contiguous_range Range>
    requires std::ranges::borrowed_range<Range>
  Buffer(Range&& range)  // It is implicit, so that vectors, arrays and spans can be passed as they are.
      : Buffer(std::ranges::data(range), std::ranges::size(range), dtype_of<std::ranges::range_value_t<Range>>()) {}

  [[nodiscard]] std::size_t bytes() const { return count * size_of(dtype); }
  [[nodiscard]] std::byte* begin_bytes() const { return static_cast<std::byte*>(data); }
};

}  // namespace covey
