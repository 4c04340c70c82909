#pragma once

#include <cstdint>
#include <string>

#include "base/elements.h"

namespace covey::net {

/// Describes a collective call. Every frame carries it, so ranks that made different calls notice without extra
/// messages.
struct Call {
  enum class Kind : std::uint8_t {
    barrier,
    all_reduce,
    reduce_scatter,
    all_gather,
    broadcast,
    all_to_all,
    message,
    step,
    split_layer,
    pipeline
  };

  Kind kind = Kind::barrier;
  DType dtype = DType::uint8;
  Op op = Op::sum;
  std::uint8_t algorithm = 0;
  std::int32_t root = 0;
  std::uint64_t count = 0;

  bool operator==(const Call&) const = default;
};

std::string describe(const Call& call);

enum class FrameKind : std::uint32_t {
  message,  ///< Part of a call; matched with a posted receive.
  probe,    ///< Only says which call its sender is stuck in.
  put       ///< Lands in a window without the receiver's help.
};

struct FrameHeader {
  FrameKind kind = FrameKind::message;
  std::uint32_t generation = 0;
  std::uint64_t context = 0;   ///< The group, or the window of a put.
  std::uint64_t sequence = 0;  ///< The call's number within its group.
  std::uint64_t tag = 0;       ///< The transfer's number within its call, or a put's offset.
  std::uint64_t bytes = 0;
  Call call;
  std::uint64_t slot = 0;  ///< Where a shared-memory link has put the payload.
};
static_assert(sizeof(FrameHeader) == kCacheLine);

constexpr std::size_t kMaxPayload = 128 * kKiB;

}  // namespace covey::net
