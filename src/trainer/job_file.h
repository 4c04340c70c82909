#pragma once

#include <filesystem>
#include <optional>
#include <span>

#include "covey/optimizers.h"
#include "covey/sampler.h"
#include "covey/training.h"
#include "trainer/layers.h"

namespace covey::trainer {

enum class Task : std::uint8_t { classification, regression };

/// `automatic` is a GPU where the worker has one.
enum class Processor : std::uint8_t { cpu, cuda, automatic };

struct ModelPlan {
  Task task = Task::classification;
  std::vector<Layer> layers;
  std::string source;  ///< The [model] table in a fixed spelling. Checkpoints carry it.
};

struct DataFiles {
  std::filesystem::path inputs;
  std::filesystem::path labels;  ///< Empty if the inputs' file holds them.
};

struct DataPlan {
  std::string place;  ///< Of the [data] table, for messages.
  DataFiles train;
  DataFiles test;
  std::vector<std::string> targets;  ///< Columns of a CSV file.
  std::vector<std::string> ignored;
  std::optional<bool> header;
  double holdout = 0;
  double divide_by = 1;
  bool standardize = false;
  Shape shape;
};

/// A job file, checked.
struct JobFile {
  static constexpr int kVersion = 1;

  DataPlan data;
  ModelPlan model;
  Rule rule;
  Schedule schedule;  ///< Its total_steps is left for when the data's size is known.
  std::int64_t epochs_between_drops = 1;
  TrainingOptions training;
  SamplerOptions sampling;
  Processor device = Processor::cpu;
  std::int64_t epochs = 1;
  std::int64_t accumulate = 1;
  bool variable_batch = false;
  double save_every_seconds = 0;
  std::string train_place;
};

/// `settings` are KEY=VALUE, and override the file. Without `needs_data`, its data may be on other hosts alone.
JobFile read_job(const std::filesystem::path& path, std::span<const std::string> settings, bool needs_data = true);

/// Reads ModelPlan::source back.
ModelPlan read_model_plan(const std::string& source, const std::string& origin);

}  // namespace covey::trainer
