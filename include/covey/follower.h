#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

namespace covey {

/// For an evaluator: the checkpoints that a chief saves to one folder, as they come. In a cluster's job they come
/// through the store; elsewhere both must see the folder.
class Follower {
 public:
  struct Checkpoint {
    std::filesystem::path folder;  ///< A private copy, which lasts until the next one.
    std::int64_t step = 0;
  };

  /// `interrupt` is called during waits, and throws to end one.
  explicit Follower(std::filesystem::path folder, std::function<void()> interrupt = {});
  Follower(Follower&&) noexcept;
  ~Follower();

  /// Waits for the newest that it has not returned yet. Nothing once the workers have ended; or, where no launcher says
  /// so, after `patience` seconds.
  std::optional<Checkpoint> next(double patience);

  /// Copies the last one to `folder` unless that holds one with a score as high. Returns whether it did.
  bool export_if_best(double score, const std::filesystem::path& folder);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace covey
