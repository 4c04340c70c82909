#pragma once

#include <filesystem>
#include <map>

#include "covey/group.h"
#include "covey/sampler.h"
#include "state/optimizer_state.h"
#include "state/shards.h"
#include "state/staged_weights.h"

namespace covey {

/// The parameters that were frozen at the start, by name, each with the checksum that it then had. It has none if only
/// another stage of a pipeline held it.
using FrozenBase = std::map<std::string, std::optional<std::uint32_t>>;

/// Everything that a checkpoint holds, as it lies in one worker's memory. It does not depend on the number of workers.
struct TrainingState {
  std::vector<Tensor> model;            ///< Parameters and buffers, under all their names.
  OptimizerState* optimizer = nullptr;  ///< If it is null, only the weights are loaded.
  std::vector<Tensor> others;           ///< State that the caller keeps itself. It goes with the optimizer's.
  std::span<const Rule> rules;          ///< By parameter.
  Shards* shards = nullptr;             ///< Holds the values of the model's split tensors.
  Sampler* sampler = nullptr;
  std::int64_t step = 0;
  std::string extra = "{}";  ///< JSON of the caller's own.
  /// The state of the servers' update rule. A load leaves as they are those that the checkpoint lacks.
  std::vector<Tensor> of_servers;
  StagedWeights* staged = nullptr;  ///< Knows where the values of a pipeline's tensors are.
  FrozenBase base;                  ///< A save leaves out those of them that have not changed.
};

/// Writes the whole state from this rank alone, between two steps.
void save_checkpoint(const std::filesystem::path& folder, const TrainingState& state);

/// Collective. Rank 0 reads the files, and sends the others the tensors that they do not have already. A checkpoint
/// that does not fit is refused before anything changes.
void load_checkpoint(const std::filesystem::path& named, const Group& group, TrainingState& state);

/// Collective: the `extra` of the checkpoint that rank 0 sees there.
std::string read_extra(const std::filesystem::path& folder, const Group& group);

/// Collective: whether rank 0 sees a checkpoint there. One that has lost its manifest is an error.
bool has_checkpoint(const std::filesystem::path& folder, const Group& group);

}  // namespace covey
