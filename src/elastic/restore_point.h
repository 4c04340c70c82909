#pragma once

#include <deque>

#include "state/whole_state.h"
#include "worker/worker.h"

namespace covey {

/// Lets a pipeline survive the loss of any workers. Only a parameter's stage has its present weights and state, so
/// every worker also keeps all of them as they were some steps ago. The next such copy travels a little in each step.
///
/// A worker replaces its point only when it knows that all have the next copy. So whichever point the survivors are
/// furthest at, each of them has it.
class RestorePoint {
 public:
  using BufferValues = std::vector<std::vector<std::byte>>;

  /// `state` holds the point's optimizer state, and `buffers` are the model's as the last step left them.
  RestorePoint(const Arena& arena, WholeState& state, BufferValues& buffers);

  /// Whether the arena and `state` are those of the present step, as they always are without a pipeline.
  [[nodiscard]] bool is_whole() const { return is_whole_; }
  [[nodiscard]] std::vector<std::int64_t> restorable_steps() const;

  /// Collective. Runs the `update` that follows that many `steps`, and meanwhile sends a part of the next copy.
  void around_update(Worker& worker, std::span<const Rule> rules, std::int64_t steps,
                     const std::function<void()>& update);
  /// Collective. Makes every worker whole.
  void complete(Worker& worker, std::span<const Rule> rules, std::int64_t steps);
  /// Goes back to the point, and returns its number of steps.
  std::int64_t roll_back();
  /// Moves on to the next copy, if that is complete and of that many steps.
  bool catch_up(std::int64_t steps);

 private:
  struct Part {
    std::span<std::byte> bytes;
    int holder;
  };
  struct Copy {
    std::int64_t steps = -1;
    std::shared_ptr<net::Memory> weights;
    BufferValues buffers;
  };

  void take_weights(Copy& copy, std::int64_t steps) const;
  void begin_copy(const Worker& worker, std::span<const Rule> rules, std::int64_t steps);
  std::vector<Work> send_parts(const Group& group, double most_bytes);
  void promote();

  const Arena& arena_;
  WholeState& state_;
  BufferValues& buffers_;
  bool is_whole_ = true;
  Copy point_;
  Copy next_;
  WholeState next_state_;
  std::vector<Rule> next_rules_;
  std::deque<Part> unsent_;
  std::vector<bool> has_moved_;  // By parameter: whether it has been updated since the workers were whole.
  bool has_next_ = false;        // This worker has all of the next copy.
};

}  // namespace covey
