#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "covey/group.h"
#include "covey/plan.h"
#include "trainer/job_file.h"

namespace covey::trainer {

/// Runs this process's rank of the job, and returns the exit status.
int train(const std::filesystem::path& job_file, const std::filesystem::path& out,
          std::span<const std::string> settings);

/// Measures a few steps of the job here, and prints the plan for `cluster`.
void print_plan(const std::filesystem::path& job_file, std::span<const std::string> settings, const Cluster& cluster,
                bool as_json);

/// Runs the job's evaluator, which evaluates each of the chief's checkpoints and exports the best.
void follow_run(JobFile job, const std::filesystem::path& out, const GroupOptions& options);

/// Puts a table, or arrays with their `labels`, into a cache of Ignite. `as_values` is for regression.
void load_cache(const std::string& target, const std::filesystem::path& file, const std::filesystem::path& labels,
                bool as_values, bool replace);

/// Prints an answer for each sample of `data`.
void predict(std::filesystem::path folder, const std::filesystem::path& data, bool as_json);

}  // namespace covey::trainer
