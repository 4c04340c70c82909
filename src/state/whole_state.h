#pragma once

#include "state/optimizer_state.h"

namespace covey {

/// All of an optimizer's state, in one worker's own memory. Slots that are never written take none.
class WholeState final : public OptimizerState {
 public:
  explicit WholeState(const Arena& arena);

  void read(std::size_t parameter, std::size_t slot, std::span<std::byte> whole) const override;
  void write(std::size_t parameter, std::size_t slot, std::span<const std::byte> whole) override;
  [[nodiscard]] std::int64_t updates(std::size_t parameter) const override { return updates_.at(parameter); }
  void set_updates(std::size_t parameter, std::int64_t count) override { updates_.at(parameter) = count; }
  [[nodiscard]] std::span<std::byte> of(std::size_t parameter, std::size_t slot) const;

  /// Applies `rule` to the arena's weights, from its gradient times `scale`.
  void update(std::size_t parameter, const Rule& rule, double scale, std::size_t threads);

 private:
  std::vector<std::size_t> offsets_;
  std::shared_ptr<net::Memory> memory_;
  std::vector<std::int64_t> updates_;
};

/// Of the slots that `rules` use.
void copy_state(const OptimizerState& from, OptimizerState& to, std::span<const Rule> rules);

}  // namespace covey
