#pragma once

#include <deque>
#include <optional>

#include "state/checkpoint.h"
#include "state/whole_state.h"

namespace covey {

/// The saves that a worker of an elastic job was asked for since its last step, and left to the chief. The worker makes
/// them itself if it becomes the chief before another step is committed.
///
/// The weights and the fused optimizer's state stay where they are until then, so only the rest is copied.
class DeferredSaves {
 public:
  struct Save {
    std::filesystem::path folder;
    TrainingState state;  ///< It points into the arena, and to the next two members.
    std::deque<std::vector<std::byte>> copies;
    std::unique_ptr<Sampler> sampler;
    std::uint64_t fingerprint = 0;
  };

  DeferredSaves(const Arena& arena, const WholeState& optimizer) : arena_(arena), optimizer_(optimizer) {}

  /// Replaces an earlier request for the same folder.
  void add(const std::filesystem::path& folder, TrainingState state);
  void forget(const std::filesystem::path& folder);
  void clear() { saves_.clear(); }
  [[nodiscard]] bool empty() const { return saves_.empty(); }
  /// Returns the requests, oldest first, and forgets them.
  std::vector<std::unique_ptr<Save>> take() { return std::exchange(saves_, {}); }
  /// False if the program has changed the weights or the optimizer's state since the request.
  [[nodiscard]] bool is_intact(const Save& save) const { return save.fingerprint == fingerprint(); }

 private:
  [[nodiscard]] std::uint64_t fingerprint() const;

  const Arena& arena_;
  const WholeState& optimizer_;
  std::vector<std::unique_ptr<Save>> saves_;
};

}  // namespace covey
