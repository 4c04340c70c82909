#pragma once

#include <filesystem>

#include "covey/plan.h"
#include "record/note.h"

namespace covey::record {

/// A run as its journal tells it, over all its restarts.
struct History {
  struct Point {
    std::int64_t step = 0;
    double value = 0;
  };
  struct Happening {
    double seconds = 0;  ///< Since the run began.
    std::int64_t step = 0;
    std::string text;
  };

  /// A folder with no journal may still have a job file's metrics.
  static History read(const std::filesystem::path& folder);

  std::string strategy;
  std::vector<std::string> workers;  ///< The latest.
  std::int64_t steps = 0;
  double seconds = 0;  ///< While it ran.
  double seconds_lost = 0;
  std::map<std::string, std::vector<Point>> curves;
  Efforts efforts;
  net::Traffic traffic;
  std::string plan;
  std::vector<LayerPlan> layers;
  std::vector<Happening> happenings;
  std::string failure;  ///< That it ended with.
  std::int64_t damaged_lines = 0;
};

/// Fails, naming it, if a folder within this one holds `mark`.
void refuse_folder_of_runs(const std::filesystem::path& folder, std::string_view mark);

/// One sentence on what limits the run, and what to try.
std::string verdict_on(const History& run);

/// One HTML page that needs nothing else.
std::string page_of(const History& run, const std::string& title);

}  // namespace covey::record
