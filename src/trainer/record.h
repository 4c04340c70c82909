#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>

#include "state/folder_lock.h"
#include "trainer/encoding.h"

namespace covey::trainer {

/// What `covey train` keeps in a checkpoint beside the tensors.
struct Record {
  static constexpr int kVersion = 1;

  std::string model;  ///< ModelPlan::source.
  Encoding encoding;
  std::optional<double> best_score;  ///< Higher is better.
  double epoch_loss = 0;             ///< Summed over the samples of the epoch so far.
  double epoch_samples = 0;
  double seconds = 0;

  /// What changes from step to step, as bytes.
  [[nodiscard]] std::string progress() const;
  void set_progress(const std::string& bytes);

  [[nodiscard]] std::string to_json() const;
  /// Of the checkpoint in `folder`.
  static Record read(const std::filesystem::path& folder);
  static Record from_json(const std::string& text, const std::string& origin);
};

/// The folder of a run: two checkpoints and a log. Only rank 0 makes one, and only one job at a time can.
class RunFolder {
 public:
  static constexpr const char* kLatest = "latest";
  static constexpr const char* kBest = "best";
  static constexpr const char* kExport = "export";  ///< An evaluator's choice.

  explicit RunFolder(const std::filesystem::path& folder);

  /// Drops the lines of later epochs, which a resumed run is about to write again. Adds those of `known` that it lacks.
  void keep_metrics_up_to(std::int64_t epoch, std::map<std::int64_t, std::string> known) const;
  void append_metrics(const nlohmann::ordered_json& line) const;

 private:
  std::filesystem::path metrics_;
  FolderLock lock_;
};

}  // namespace covey::trainer
