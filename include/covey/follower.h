#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

namespace covey {

/// Lets an evaluator follow the checkpoints that a chief saves to one folder. In a cluster's job they arrive through
/// the store; elsewhere both processes must see the folder.
class Follower {
 public:
  struct Checkpoint {
    std::filesystem::path folder;  ///< It is a private copy, which lasts until the next checkpoint.
    std::int64_t step = 0;
  };

  /// `interrupt` is called during waits, and throws to end one.
  explicit Follower(std::filesystem::path folder, std::function<void()> interrupt = {});
  Follower(Follower&&) noexcept;
  ~Follower();

  /// Waits for a checkpoint that it has not returned yet, and returns the newest. It returns nothing once the workers
  /// have ended or, if no launcher reports that, after `patience` seconds.
  std::optional<Checkpoint> next(double patience);

  /// Copies the last checkpoint to `folder`, unless the one there has a score as high. Returns whether it did.
  bool export_if_best(double score, const std::filesystem::path& folder);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace covey
