#pragma once

#include <filesystem>
#include <mutex>
#include <set>
#include <vector>

#include "server/spec.h"

namespace covey::server {

/// Adds up the Rényi divergence of rounds of the sampled Gaussian mechanism. Any thread may call it.
class Accountant {
 public:
  static constexpr const char* kFile = "privacy.json";
  static constexpr int kVersion = 1;

  /// `fraction` is the probability with which a round samples each client.
  Accountant(double fraction, const Privacy& privacy);

  /// Returns the epsilon that will have been spent after `more` further rounds.
  [[nodiscard]] double epsilon(std::int64_t more = 0) const;
  [[nodiscard]] bool allows_a_round() const { return privacy_.budget == 0 || epsilon(1) <= privacy_.budget; }
  /// Call this before the round's result is sent to anyone.
  void spend_a_round();

  /// Writes what has been spent to a checkpoint's folder, now and after every round: a crash must not give back the
  /// rounds since the checkpoint.
  void keep_record_in(const std::filesystem::path& folder);
  /// Takes over what the folder's record has spent, if that is more.
  void resume_from(const std::filesystem::path& folder);

 private:
  void write(const std::filesystem::path& folder) const;

  Privacy privacy_;
  std::vector<double> cost_;  // The cost of one round at each Rényi order.
  mutable std::mutex mutex_;
  std::vector<double> spent_;
  std::set<std::filesystem::path> folders_;
};

}  // namespace covey::server
