#include "state/model_values.h"

#include <set>

#include "base/bytes.h"
#include "base/digest.h"
#include "base/text.h"

namespace covey {
namespace {

std::optional<std::size_t> staged_parameter(const TrainingState& state, const Tensor& tensor) {
  return state.staged != nullptr ? state.staged->parameter_at(tensor.data) : std::nullopt;
}

bool is_split(const TrainingState& state, const Tensor& tensor) {
  return state.shards != nullptr && state.shards->parameter_at(tensor.data);
}

bool is_on_another_stage(const TrainingState& state, const Tensor& tensor) {
  const auto parameter = staged_parameter(state, tensor);
  return parameter && !state.staged->is_current(*parameter);
}

// Returns the tensor's own memory where that has the values in row-major order, and otherwise fills `copy`.
std::string_view values_of(const TrainingState& state, const Tensor& tensor, std::vector<std::byte>& copy) {
  if (tensor.strides.empty() && !is_split(state, tensor) && !is_on_another_stage(state, tensor))
    return as_text(tensor.span());
  copy.resize(tensor.bytes());
  read_weights(state, tensor, copy.data());
  return as_text(copy);
}

std::string hash_of(const Tensor& tensor, std::string_view values) {
  return Sha256().add(tensor.type()).add(values).hex();
}

}  // namespace

void read_weights(const TrainingState& state, Tensor tensor, std::byte* row_major) {
  if (const auto parameter = state.shards != nullptr ? state.shards->parameter_at(tensor.data) : std::nullopt)
    return state.shards->read(*parameter, row_major);
  std::vector<std::byte> in_memory_order;
  if (const auto parameter = staged_parameter(state, tensor)) {
    if (tensor.strides.empty()) return state.staged->read(*parameter, row_major);
    in_memory_order.resize(tensor.bytes());
    state.staged->read(*parameter, tensor.data = in_memory_order.data());
  }
  copy_to_row_major(tensor, row_major);
}

void write_weights(const TrainingState& state, Tensor tensor, const std::byte* row_major) {
  if (const auto parameter = state.shards != nullptr ? state.shards->parameter_at(tensor.data) : std::nullopt)
    return state.shards->keep(*parameter, row_major);
  const auto parameter = staged_parameter(state, tensor);
  if (!parameter) return copy_from_row_major(row_major, tensor);
  if (tensor.strides.empty()) return state.staged->keep(*parameter, row_major);
  std::vector<std::byte> in_memory_order(tensor.bytes());
  tensor.data = in_memory_order.data();
  copy_from_row_major(row_major, tensor);
  state.staged->keep(*parameter, tensor.data);
}

std::uint32_t checksum_of(const Tensor& tensor) {
  std::vector<std::byte> copy;
  return checksum(values_of({}, tensor, copy));
}

std::optional<std::uint32_t> own_checksum(const TrainingState& state, const Tensor& tensor) {
  if (is_split(state, tensor) || is_on_another_stage(state, tensor)) return std::nullopt;
  return checksum_of(tensor);
}

std::map<std::string, std::string> hash_unchanged_base(const TrainingState& state) {
  std::set<std::string> updated;
  for (std::size_t parameter = 0; parameter < state.optimizer->size() && !state.base.empty(); ++parameter) {
    if (state.optimizer->updates(parameter) > 0) updated.insert(state.optimizer->describe(parameter).name);
  }
  std::map<const std::byte*, std::string> by_place;
  std::vector<std::byte> copy;
  for (const Tensor& tensor : state.model) {
    const auto frozen = state.base.find(tensor.name);
    if (frozen == state.base.end() || updated.contains(tensor.name) || tensor.count() == 0) continue;
    const std::string_view values = values_of(state, tensor, copy);
    if (!frozen->second || frozen->second == checksum(values)) by_place[tensor.data] = hash_of(tensor, values);
  }
  std::map<std::string, std::string> hashes;
  for (const Tensor& tensor : state.model) {
    if (tensor.count() > 0 && by_place.contains(tensor.data)) hashes[tensor.name] = by_place[tensor.data];
  }
  return hashes;
}

void check_base(const TrainingState& state, const Manifest& manifest, const Group& group, const std::string& folder) {
  if (manifest.base.empty()) return;
  std::array<std::int64_t, 1> first_wrong = {std::ssize(state.model)};
  std::map<std::string, std::string> missing = manifest.base;
  std::vector<std::byte> copy;
  for (std::int64_t index = 0; index < std::ssize(state.model); ++index) {
    const Tensor& tensor = state.model[index];
    const bool is_ours_to_check = is_split(state, tensor) ? group.rank() == 0 : !is_on_another_stage(state, tensor);
    if (missing.erase(tensor.name) == 0 || !is_ours_to_check || index > first_wrong[0]) continue;
    if (hash_of(tensor, values_of(state, tensor, copy)) != manifest.base.at(tensor.name)) first_wrong[0] = index;
  }
  if (!missing.empty()) fail(folder, " was saved over a frozen ", missing.begin()->first, ", which this model lacks");
  group.all_reduce(first_wrong, Op::min);
  if (first_wrong[0] == std::ssize(state.model)) return;
  fail(folder,
       " holds only what trains, and it was saved over other frozen weights: ", state.model.at(first_wrong[0]).name,
       " differs; load the same base model first, in the same type");
}

}  // namespace covey
