#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace covey {

/// An adapter's part in an elastic job. The adapter keeps a *snapshot* of whatever its caller changes from step to
/// step, such as the loader's position and a scheduler, as it stood before the step's first batch.
///
/// After a step that is not committed, and before a newcomer's first batch, it calls recover(). Before the next batch
/// it puts back the snapshot that this returned, and calls take_part().
class Recovery {
 public:
  /// Returns the snapshot. With `for_newcomer`, it includes the state that an uncommitted step leaves unchanged, such
  /// as that of the caller's own optimizer.
  using Describe = std::function<std::string(bool for_newcomer)>;

  virtual ~Recovery() = default;

  [[nodiscard]] virtual bool must_recover() const = 0;
  /// Waits for the next generation, and returns the snapshot of one of its workers. If the job is over, it calls
  /// end_process().
  virtual std::string recover(const Describe& describe) = 0;
  /// Until this call, the caller's group holds only the workers that are at the same point of the program.
  virtual void take_part() = 0;
  /// False while this worker's weights may not be the job's.
  [[nodiscard]] virtual bool is_current() const = 0;

  /// A pipeline goes back several steps when it loses a stage. Returns the numbers of steps to which it may go back,
  /// whose snapshots the adapter must keep.
  [[nodiscard]] virtual std::vector<std::int64_t> restorable_steps() const = 0;
  /// Collective. Gives every worker all of a pipeline's state, so that no step so far need be redone.
  virtual void secure() = 0;
};

}  // namespace covey
