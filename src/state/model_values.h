#pragma once

#include "state/checkpoint.h"
#include "state/manifest.h"

/// Reaches the values of a `TrainingState`'s model, which a plan may have split or put on other ranks.
namespace covey {

void read_weights(const TrainingState& state, Tensor tensor, std::byte* row_major);
/// Every rank makes the same change.
void write_weights(const TrainingState& state, Tensor tensor, const std::byte* row_major);

/// The checksum of a tensor's values in row-major order.
std::uint32_t checksum_of(const Tensor& tensor);
/// Returns nothing unless this rank has all of the tensor's present values.
std::optional<std::uint32_t> own_checksum(const TrainingState& state, const Tensor& tensor);

/// Returns a manifest's `base`: the hashes of the tensors of `state.base` that have not changed, under all their names.
std::map<std::string, std::string> hash_unchanged_base(const TrainingState& state);
/// Collective. Throws unless the model has the values that the checkpoint in `folder` has left out.
void check_base(const TrainingState& state, const Manifest& manifest, const Group& group, const std::string& folder);

}  // namespace covey
