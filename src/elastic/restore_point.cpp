#include "elastic/restore_point.h"

#include <cmath>

#include "base/log.h"

namespace covey {
namespace {

// Beginning a copy and keeping it each take a pass through memory, which only several steps make up for.
constexpr std::int64_t kLeastStepsBetweenCopies = 8;

// A parameter that has had no update has a state of zeros, even if it had another before the state was reset.
void replace_state(const OptimizerState& from, OptimizerState& to, std::span<const Rule> rules) {
  for (std::size_t parameter = 0; parameter < rules.size(); ++parameter) {
    for (std::size_t slot = 0; slot < kStateSlots && from.updates(parameter) == 0; ++slot)
      to.write(parameter, slot, {});
  }
  copy_state(from, to, rules);
}

}  // namespace

RestorePoint::RestorePoint(const Arena& arena, WholeState& state, BufferValues& buffers)
    : arena_(arena),
      state_(state),
      buffers_(buffers),
      point_{.weights = net::Memory::make_private(arena.bytes())},
      next_{.weights = net::Memory::make_private(arena.bytes())},
      next_state_(arena) {}

std::vector<std::int64_t> RestorePoint::restorable_steps() const {
  if (is_whole_) return {};
  return next_.steps >= 0 ? std::vector{point_.steps, next_.steps} : std::vector{point_.steps};
}

void RestorePoint::take_weights(Copy& copy, std::int64_t steps) const {
  copy.steps = steps;
  copy.buffers = buffers_;
  std::copy_n(arena_.data(Arena::weights), arena_.bytes(), copy.weights->data());
}

void RestorePoint::begin_copy(const Worker& worker, std::span<const Rule> rules, std::int64_t steps) {
  has_next_ = false;
  unsent_.clear();
  take_weights(next_, steps);
  next_rules_.assign(rules.begin(), rules.end());
  const Arrangement& now = worker.now();
  for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
    next_state_.set_updates(parameter, now.state.updates(parameter));
    if (!has_moved_[parameter] && now.state.updates(parameter) == 0) continue;  // Every worker has it already.
    const int holder = now.holding(parameter).line.at(0);
    unsent_.push_back(
        {{next_.weights->data() + arena_.offsets()[parameter], arena_.parameter(parameter).bytes()}, holder});
    const auto names = state_names(rules[parameter]);
    for (std::size_t slot = 0; slot < kStateSlots; ++slot) {
      if (names.at(slot).empty() || now.state.updates(parameter) == 0) continue;
      unsent_.push_back({next_state_.of(parameter, slot), holder});
      if (holder == worker.group.rank()) now.state.read(parameter, slot, unsent_.back().bytes);
    }
  }
}

std::vector<Work> RestorePoint::send_parts(const Group& group, double most_bytes) {
  std::vector<Work> calls;
  for (double left = std::max(most_bytes, static_cast<double>(kMiB) / 16); left >= 1 && !unsent_.empty();) {
    Part& part = unsent_.front();
    const auto bytes = static_cast<std::size_t>(std::min(left, static_cast<double>(part.bytes.size())));
    calls.push_back(group.broadcast_async(part.bytes.first(bytes), part.holder));
    part.bytes = part.bytes.subspan(bytes);
    left -= static_cast<double>(bytes);
    if (part.bytes.empty()) unsent_.pop_front();
  }
  return calls;
}

void RestorePoint::promote() {
  std::swap(point_, next_);
  replace_state(next_state_, state_, next_rules_);
  next_.steps = -1;
  has_next_ = false;
}

void RestorePoint::around_update(Worker& worker, std::span<const Rule> rules, std::int64_t steps,
                                 const std::function<void()>& update) {
  // A loop may edit frozen weights unseen, and going back must undo that too.
  if (point_.steps < 0 && arena_.is_sparse() && worker.group.rank() == 0)
    log("to survive a loss, a pipeline keeps two more copies of the weights, frozen ones too");
  if (is_whole_) {
    take_weights(point_, steps);
    replace_state(state_, worker.now().state, rules);
    has_moved_.assign(arena_.size(), false);
    unsent_.clear();
    next_.steps = -1;
    has_next_ = is_whole_ = false;
  }
  if (has_next_) promote();  // Every worker has reported for this step, and so has finished the last one's part.
  if (next_.steps < 0 && steps >= point_.steps + kLeastStepsBetweenCopies) begin_copy(worker, rules, steps);
  std::vector<Work> calls = send_parts(worker.group, worker.now().plan.spare_bytes);
  update();
  for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
    if (worker.now().state.updates(parameter) > 0) has_moved_[parameter] = true;
  }
  std::ranges::for_each(calls, &Work::wait);
  has_next_ = next_.steps >= 0 && unsent_.empty();
}

void RestorePoint::complete(Worker& worker, std::span<const Rule> rules, std::int64_t steps) {
  if (is_whole_) return;
  worker.group.barrier();  // After this, no worker is about to promote a copy that another has begun to overwrite.
  if (has_next_) promote();
  begin_copy(worker, rules, steps);
  std::vector<Work> calls = send_parts(worker.group, HUGE_VAL);
  std::ranges::for_each(calls, &Work::wait);
  has_next_ = true;
  worker.group.barrier();
  promote();
  for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter)
    worker.now().staged.keep(parameter, point_.weights->data() + arena_.offsets()[parameter]);
  is_whole_ = true;
}

std::int64_t RestorePoint::roll_back() {
  std::copy_n(point_.weights->data(), arena_.bytes(), arena_.data(Arena::weights));
  for (std::size_t index = 0; index < buffers_.size(); ++index)
    std::ranges::copy(point_.buffers[index], buffers_[index].begin());
  is_whole_ = true;
  return point_.steps;
}

bool RestorePoint::catch_up(std::int64_t steps) {
  if (!has_next_ || next_.steps != steps) return false;
  promote();
  roll_back();
  return true;
}

}  // namespace covey
