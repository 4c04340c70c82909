#pragma once

#include <condition_variable>
#include <filesystem>
#include <thread>

#include "covey/plan.h"
#include "net/progress_engine.h"
#include "record/note.h"

namespace covey::record {

/// Rank 0's files about a run: the journal itself, TensorBoard's events and the trace. A thread of its own writes
/// them, so no caller waits for a disk; and if that fails, training goes on without them.
class Journal final : public net::ProgressEngine::NoteReader {
 public:
  static constexpr const char* kFile = "run.jsonl";
  static constexpr int kVersion = 1;

  /// Writes nothing before start(). With `outlives_peers`, the job does not end when another worker fails.
  Journal(std::filesystem::path folder, bool traces, bool outlives_peers);
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal() override;

  /// `step` is the number of steps that were taken before this start.
  void start(std::int64_t step, const std::string& strategy, const std::vector<std::string>& workers);
  void add_scalar(std::int64_t step, std::string_view name, double value);
  void add_plan(const PlanSummary& plan);
  /// Records a change of workers. `lost` is the seconds of training that the change cost.
  void add_change(std::int64_t step, const std::vector<std::string>& workers, const std::string& reason, double lost);

  void hear(std::string_view note) override;
  void settle(const std::string& failure, bool is_of_a_peer) override;

  /// Returns the pace over the last few seconds.
  [[nodiscard]] Pace pace() const;

 private:
  struct Files;
  using Task = std::function<void(Files&)>;

  void post(Task task);
  void run();
  void take(Files& files, const Note& note, double heard_at);

  std::filesystem::path folder_;
  bool traces_;
  bool outlives_peers_;
  std::unique_ptr<Files> files_;  // The thread's own.
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Task> tasks_;
  Efforts recent_;
  std::uint64_t posted_ = 0;
  std::uint64_t written_ = 0;
  bool has_started_ = false;
  bool hurries_ = false;
  bool ends_ = false;
  std::thread thread_;
};

}  // namespace covey::record
