#include "base/elements.h"

#include <array>

#include "base/text.h"

namespace covey {
namespace {

constexpr std::array<std::string_view, 12> kDTypeNames = {"float32", "float64", "float16", "bfloat16",
                                                          "int8",    "int16",   "int32",   "int64",
                                                          "uint8",   "uint16",  "uint32",  "uint64"};
constexpr std::array<std::size_t, 12> kSizes = {4, 8, 2, 2, 1, 2, 4, 8, 1, 2, 4, 8};
constexpr std::array<std::string_view, 4> kOpNames = {"sum", "mean", "min", "max"};

// A value out of range can come from a peer, on its way into an error message.
template <class Names, class Enum>
std::string_view name_in(const Names& names, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names[index] : "unknown";
}

}  // namespace

std::size_t size_of(DType dtype) { return kSizes.at(static_cast<std::size_t>(dtype)); }
std::string_view name_of(DType dtype) { return name_in(kDTypeNames, dtype); }
std::string_view name_of(Op op) { return name_in(kOpNames, op); }
DType parse_dtype(std::string_view name) { return parse_choice<DType>("element type", name, kDTypeNames); }
Op parse_op(std::string_view name) { return parse_choice<Op>("op", name, kOpNames); }

}  // namespace covey
