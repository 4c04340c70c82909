#pragma once

#include "base/matrix.h"
#include "group/communicator.h"

namespace covey {

/// One exchange of a split layer among the *members* of a line of the mesh.
///
/// It opens with a roll call of all workers, which tells how many rows each has. Nobody waits for that before sending,
/// so a round costs one delay.
class Round {
 public:
  struct Answer {
    std::uint64_t rows = 0;
    std::uint64_t oldest_pass = 0;  ///< The number of this worker's oldest pass that still counts.
  };

  Round(Communicator& world, const Group& line, std::size_t parameter, bool backward, Answer own);

  /// Returns the roll call's answers, by rank in `world`. The first call waits for them.
  std::span<const Answer> answers();
  void send(int member, const Matrix& matrix);
  void receive(int member, const Matrix& matrix);
  /// Waits until that member's matrix has arrived.
  void wait_for(int member) { receives_[member].wait(); }
  void finish();

  [[nodiscard]] int own() const { return line_.rank(); }
  /// Returns the other members, beginning with the next one, so that not all send to the same member first.
  [[nodiscard]] std::vector<int> others() const;

 private:
  const Group& line_;
  std::vector<Answer> answers_;
  std::vector<Matrix> in_use_;
  Work roll_call_;
  std::vector<Work> sends_;
  std::vector<Work> receives_;
};

}  // namespace covey
