#pragma once

#include <map>

#include "server/shard.h"
#include "server/spec.h"

namespace covey::server {

/// Combines the pushes to one server, chunk by chunk. A chunk's *round* closes when all its members have pushed.
///
/// Pushes are kept apart until then, so that their sum has a fixed order. That takes little memory: all members push in
/// the same order, and none may be more than a window ahead of its answers.
class Rounds {
 public:
  using Answer = std::function<void(int seat, std::uint64_t id, Message message)>;

  /// What a seat has said about its pushes.
  struct Terms {
    std::vector<Rule> rules;
    std::vector<int> members;
  };

  Rounds(const Spec& spec, const Chunks& chunks, int server, Answer answer);

  Terms& terms(int seat) { return seats_[seat].terms; }
  void push(int index, Message request);
  /// Serves an `apply`, `pull` or `store` request.
  Message serve(int seat, const Message& request);
  /// Rounds stop waiting for that seat. What it has pushed still counts.
  void lose(int seat);
  /// Closes a differentially private round to which nobody pushed.
  void add_noise_alone();
  [[nodiscard]] std::vector<int> awaited() const;

 private:
  struct Seat {
    Terms terms;
    std::size_t unanswered = 0;
    bool gone = false;
  };
  struct Round {
    std::vector<int> members;
    std::map<int, Message> pushes;
  };
  // The terms of a gradient, with the memory that they lie in.
  struct Sum {
    std::vector<Matrix> parts;
    std::vector<kernels::Term> terms;
    bool exists = false;
  };

  [[nodiscard]] bool awaits(const Round& round, int seat) const;
  void close_if_complete(std::size_t chunk);
  void close(std::size_t index, const Round& round);
  [[nodiscard]] Sum add_up(const Chunk& chunk, const Round& round) const;
  [[nodiscard]] kernels::Gradient gradient_of(const Chunk& chunk, const Sum& sum) const;
  void update(std::size_t chunk, int seat, const kernels::Gradient& gradient);
  Shard& shard();

  const Spec& spec_;
  const Chunks& chunks_;
  Answer answer_;
  std::optional<Shard> shard_;
  std::map<int, Seat> seats_;
  std::map<std::size_t, Round> open_;
  std::map<std::size_t, Matrix> held_;  // A sum that is all zeros has no memory.
};

}  // namespace covey::server
