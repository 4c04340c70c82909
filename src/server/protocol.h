#pragma once

#include "net/channel.h"

/// The protocol of push and pull. A *table* is one model on a set of servers, cut into *chunks*. Each worker that
/// pushes to it has a *seat*. A request with an id gets one answer with that id.
namespace covey::server {

using net::Message;

enum class Kind : std::uint8_t {
  heartbeat,
  open,     ///< The worker's name and a `Spec`, with its seat as the number. The answer's number is its seat.
  rules,    ///< One rule for each tensor, for this seat's later updates.
  members,  ///< The seats whose pushes are combined with this seat's later ones; if empty, each push stands alone.
  push,     ///< A gradient with a weight. The number is as for `pull`.
  apply,    ///< Applies a held sum times the weight, unless another worker has asked first. It then acts as `pull`.
  pull,     ///< The number is the version that the worker has, and the answer's is the version that it gets.
            ///< A body is the checksum of the worker's values, and the answer leaves them out if it is right.
  store,    ///< Overwrites a slot.
  gate,     ///< A `Signal` as the form. The answer is a `Verdict`.
  stop,     ///< The server passes it on to all the table's workers.
  goodbye,
  answer,
  error  ///< The reason, as text.
};

/// How a body holds a chunk.
enum class Form : std::uint8_t {
  absent,  ///< There is no gradient, or no change.
  dense,
  rows,      ///< One byte for each row that says whether it follows, and then those rows. An empty body has none.
  bfloat16,  ///< These two hold a change to float32 values, with fewer bits.
  int8
};

/// These slots come in addition to those of the optimizer's state.
enum Slot : std::uint16_t { kValues = 16, kSum, kUpdates };

/// These special versions say that the worker has no values yet, or wants none.
constexpr std::int64_t kNoVersion = -1;
constexpr std::int64_t kWantsNothing = -2;
/// This is the version of values that nobody has stored. A store with `kIfUnstored` as its number replaces only those.
constexpr std::int64_t kUnstored = 0;
constexpr std::int64_t kIfUnstored = 1;

/// These special seats say that the worker only reads, or takes the next free seat.
constexpr int kNoSeat = -1;
constexpr int kAnySeat = -2;

/// The most that a worker may have pushed to one server without an answer; and the same again for pulls.
constexpr std::size_t kMaxWindowBytes = 16 * kMiB;

inline Message make_message(Kind kind, Message::Head head = {}) {
  head.kind = static_cast<std::uint8_t>(kind);
  return {head};
}

inline Kind kind_of(const Message& message) { return static_cast<Kind>(message.head.kind); }
inline Form form_of(const Message& message) { return static_cast<Form>(message.head.form); }

}  // namespace covey::server
