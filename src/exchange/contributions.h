#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "covey/buffer.h"
#include "covey/training.h"

namespace covey {

/// The form in which a worker has one parameter's gradient. A gradient that is in the arena may have factors too.
enum GradientForm : std::uint8_t { kNoGradient, kFactorsAlone, kInArena };

/// Says whose gradients go into a step, and with which weights. It is the same on all workers.
struct Contributions {
  Combine combine = Combine::mean;
  std::span<const double> weights;                       ///< By rank.
  std::span<const std::span<const std::uint8_t>> forms;  ///< A `GradientForm`, by rank and then by parameter.
  bool reduced = false;                                  ///< Each worker's own arena holds the combined gradient.
  /// True when finite gradients are combined for the first time. Only then may a lossy exchange apply error feedback.
  bool feeds_back = false;
  /// If given, this one worker's copy of the combined gradient is to replace the others'.
  std::optional<int> source;

  [[nodiscard]] bool has_in_arena(std::size_t rank, std::size_t parameter) const {
    return forms[rank][parameter] == kInArena && (reduced || weights[rank] != 0);
  }

  /// Whether any worker that counts has a gradient for the parameter.
  [[nodiscard]] bool is_used(std::size_t parameter) const {
    // A worker that is only standing in still holds gradients that the others have since dropped.
    if (reduced) return std::ranges::all_of(forms, [&](const auto& own) { return own[parameter] != kNoGradient; });
    for (std::size_t rank = 0; rank < weights.size(); ++rank) {
      if (forms[rank][parameter] != kNoGradient && weights[rank] != 0) return true;
    }
    return false;
  }

  [[nodiscard]] Op op() const {
    if (reduced || (combine != Combine::min && combine != Combine::max)) return Op::sum;
    return combine == Combine::min ? Op::min : Op::max;
  }
};

}  // namespace covey
