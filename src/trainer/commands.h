#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "covey/plan.h"

namespace covey::trainer {

/// Runs this process's rank of the job, and returns the exit status.
int train(const std::filesystem::path& job_file, const std::filesystem::path& out,
          std::span<const std::string> settings);

/// Measures a few steps of the job here, and prints the plan for `cluster`.
void print_plan(const std::filesystem::path& job_file, std::span<const std::string> settings, const Cluster& cluster,
                bool as_json);

/// Prints an answer for each sample of `data`.
void predict(std::filesystem::path folder, const std::filesystem::path& data, bool as_json);

}  // namespace covey::trainer
