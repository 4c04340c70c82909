#pragma once

#include <span>

#include "covey/training.h"

/// The strategies' names, and the settings that only some of them have.
namespace covey {

enum class Preset : std::uint8_t {
  automatic,
  allreduce,
  hybrid,
  reduction_server,
  parameter_server,
  downpour,
  hogwild,
  distributed_hogwild,
  local_sgd,
  federated,
  pipeline
};

constexpr std::int64_t kDefaultLocalSgdSteps = 16;

/// Refuses a name that is not a strategy.
Preset parse_preset(std::string_view name);
inline Preset preset_of(const TrainingOptions& options) { return parse_preset(options.strategy); }

std::string_view name_of(Preset preset);

/// Whether the workers themselves own the parameters, under a plan: `auto`, `hybrid`, `allreduce` and `pipeline`.
bool has_plan(const TrainingOptions& options);
/// Whether all workers step together, and get what one process would.
bool is_synchronous(const TrainingOptions& options);
bool may_use_servers_apart(const TrainingOptions& options);

std::vector<std::string_view> setting_names();
/// Parses the value from text, as Python and job files give it.
void set_setting(TrainingOptions& options, std::string_view name, std::string_view text);
/// Returns one line for each setting that is set.
std::string describe_settings(const TrainingOptions& options);

/// Refuses a setting that the strategy has no use for, that is out of range, or that does not fit that many workers.
void check_settings(const TrainingOptions& options, int workers);

}  // namespace covey
