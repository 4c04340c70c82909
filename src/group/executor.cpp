#include "group/executor.h"

#include <algorithm>
#include <cstring>

#include "kernels/reduce.h"

namespace covey {

using schedules::Action;
using schedules::Place;

Executor::Executor(const net::Call& made, const Layout& layout, std::shared_ptr<const schedules::Schedule> schedule,
                   std::shared_ptr<const std::vector<int>> members)
    : layout_(layout),
      schedule_(std::move(schedule)),
      members_(std::move(members)),
      width_(size_of(made.dtype)),
      segment_count_(layout.part_bytes / width_ * (layout.blocks ? 1 : schedule_->parts)),
      segments_(std::max<std::size_t>(1, ceil_div(made.count, segment_count_))) {
  call = made;
}

void Executor::start(net::Router& router) {
  for (std::uint32_t index = 0; index < layout_.lanes && begun_ < segments_; ++index) {
    lanes_[index] = {.segment = begun_++};
    advance(router, index);
  }
}

void Executor::on_transfer(net::Router& router, std::uint32_t lane) {
  if (--lanes_[lane].pending == 0) advance(router, lane);
}

void Executor::advance(net::Router& router, std::uint32_t index) {
  Lane& lane = lanes_[index];
  while (lane.pending == 0) {
    if (lane.next_round < schedule_->rounds.size()) {
      for (const schedules::Step& step : schedule_->rounds[lane.next_round++]) post(router, index, step);
      continue;
    }
    if (layout_.divisor != 1) {
      const std::size_t first = lane.segment * segment_count_;
      kernels::divide(call.dtype, layout_.output + first * width_, layout_.divisor,
                      std::min(segment_count_, call.count - first));
    }
    done = ++finished_ == segments_;
    if (begun_ == segments_) return;
    lane = {.segment = begun_++};
  }
}

void Executor::post(net::Router& router, std::uint32_t index, const schedules::Step& step) {
  Lane& lane = lanes_[index];
  const std::span<std::byte> bytes = locate(lane.segment, step.place, step.part);
  if (step.action == Action::copy) {
    const std::byte* source = locate(lane.segment, Place::input, step.peer).data();
    if (!bytes.empty() && source != bytes.data()) kernels::copy(bytes.data(), source, bytes.size());
    return;
  }
  constexpr unsigned kOrdinalBits = 16;
  const net::Transfer transfer{.operation = this,
                               .lane = index,
                               .tag = (lane.segment << kOrdinalBits) + step.ordinal,
                               .data = bytes.data(),
                               .bytes = bytes.size(),
                               .reduce = step.action == Action::reduce};
  ++lane.pending;
  if (step.action == Action::send) {
    router.send((*members_)[step.peer], transfer);
  } else {
    router.receive((*members_)[step.peer], transfer);
  }
}

std::span<std::byte> Executor::locate(std::size_t segment, Place place, int part) const {
  if (place == Place::nothing) return {};
  std::size_t first = segment * segment_count_;
  std::size_t count = std::min(segment_count_, call.count - first);
  if (layout_.blocks) {
    first += part * call.count;
  } else if (schedule_->parts > 1) {
    const std::size_t each = round_up(ceil_div(count, schedule_->parts), kCacheLine / width_);
    const std::size_t before = std::min(count, part * each);
    first += before;
    count = std::min(each, count - before);
  }
  return {(place == Place::input ? layout_.input : layout_.output) + first * width_, count * width_};
}

}  // namespace covey
