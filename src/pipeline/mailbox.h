#pragma once

#include <optional>

#include "base/matrix.h"
#include "group/communicator.h"

namespace covey::pipeline {

/// Carries the messages of one call of a pipeline between any two of its ranks. They may have any length, arrive in
/// order from each sender, and move while the workers compute. A send never waits.
class Mailbox {
 public:
  struct Message {
    int sender = 0;
    Matrix bytes;
  };

  /// Every rank of the communicator opens one with the same `id`.
  Mailbox(std::shared_ptr<Communicator> communicator, std::uint64_t id);

  /// The message consists of the parts, each of which begins on a cache line.
  void send(int rank, std::span<const std::span<const std::byte>> parts);
  /// Returns the oldest message. Without one it waits, if it `may_wait` and any other rank may still send.
  std::optional<Message> receive(bool may_wait);
  /// Collective. Drops whatever still comes, and returns once all ranks have closed theirs.
  void close();

 private:
  class Traffic;

  std::shared_ptr<Communicator> communicator_;
  std::shared_ptr<Traffic> traffic_;
};

}  // namespace covey::pipeline
