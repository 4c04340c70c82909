#pragma once

#include <array>
#include <memory>

#include "group/schedules.h"
#include "net/router.h"

namespace covey {

/// The buffers of one call, and how they are cut.
struct Layout {
  std::byte* input = nullptr;
  std::byte* output = nullptr;
  /// False: a segment is a run of the buffer, cut into parts. True: the buffer is blocks of the call's count, part p
  /// lies in block p, and a segment is the same run of every block.
  bool blocks = false;
  std::size_t part_bytes = net::kMaxPayload;
  std::size_t lanes = 1;  ///< Segments in flight.
  int divisor = 1;        ///< Applied to each finished segment, for a mean.
};

/// Runs any schedule over all segments of a call.
class Executor final : public net::Operation {
 public:
  static constexpr std::size_t kMaxLanes = 16;

  /// `members` maps the schedule's ranks to the job's.
  Executor(const net::Call& made, const Layout& layout, std::shared_ptr<const schedules::Schedule> schedule,
           std::shared_ptr<const std::vector<int>> members);

  void start(net::Router& router) override;
  void on_transfer(net::Router& router, std::uint32_t lane) override;
  [[nodiscard]] std::vector<int> members() const override { return *members_; }

 private:
  struct Lane {
    std::size_t segment;
    std::uint32_t next_round;
    std::uint32_t pending;
  };

  void advance(net::Router& router, std::uint32_t index);
  void post(net::Router& router, std::uint32_t index, const schedules::Step& step);
  [[nodiscard]] std::span<std::byte> locate(std::size_t segment, schedules::Place place, int part) const;

  Layout layout_;
  std::shared_ptr<const schedules::Schedule> schedule_;
  std::shared_ptr<const std::vector<int>> members_;
  std::size_t width_;
  std::size_t segment_count_;  // Elements in a full segment.
  std::size_t segments_;
  std::size_t begun_ = 0;
  std::size_t finished_ = 0;
  std::array<Lane, kMaxLanes> lanes_{};
};

}  // namespace covey
