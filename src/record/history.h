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

  /// `origin` names the journal in errors.
  static History parse(const std::string& journal, const std::string& origin);

  std::string strategy;
  std::vector<std::string> workers;  ///< The workers of the latest generation.
  std::int64_t steps = 0;
  double seconds = 0;  ///< The time spent running, without the gaps between restarts.
  double seconds_lost = 0;
  std::map<std::string, std::vector<Point>> curves;
  Efforts efforts;
  Efforts latest_efforts;                     ///< Each present worker's last line alone.
  std::map<std::string, double> peak_memory;  ///< By worker, in bytes.
  net::Traffic traffic;
  std::string plan;
  std::string plan_verdict;  ///< It is empty unless the latest plan rests on measurements.
  std::string plan_advice;
  bool do_all_hosts_pay = true;
  std::vector<LayerPlan> layers;
  std::vector<Happening> happenings;
  std::string failure;  ///< The error that ended the run, if any did.
  std::int64_t damaged_lines = 0;
};

/// Throws if a subfolder holds the file `mark`. The error names that subfolder, which the user probably meant.
void refuse_folder_of_runs(const std::filesystem::path& folder, std::string_view mark);

/// Says what limits the run's speed, and what to try.
std::string verdict_on(const History& run);

/// Returns the report as one self-contained HTML page.
std::string page_of(const History& run, const std::string& title);

}  // namespace covey::record
