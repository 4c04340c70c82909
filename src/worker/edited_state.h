#pragma once

#include <map>

#include "state/optimizer_state.h"

namespace covey {

/// Changes to an optimizer's state that wait for the next step. They cannot be written sooner, since another worker
/// may still be reading this one's slices, and may not have made the same changes.
class EditedState {
 public:
  struct Edit {
    std::int64_t updates = 0;
    std::array<std::vector<std::byte>, kStateSlots> slots;  ///< Each slot holds all its values, or is empty for zeros.
  };

  void put(std::size_t parameter, Edit edit) { edits_[parameter] = std::move(edit); }
  void clear() { edits_.clear(); }
  /// Returns 0 if there are no edits.
  [[nodiscard]] std::uint64_t hash() const;
  void write_to(OptimizerState& state) const;
  /// Returns a read-only view of `state` with the edits applied. This object and `state` must outlive the view.
  [[nodiscard]] std::unique_ptr<OptimizerState> over(const OptimizerState& state, const Arena& arena) const;

 private:
  std::map<std::size_t, Edit> edits_;
};

}  // namespace covey
