#include "state/checkpoint.h"

#include <fstream>

#include "base/bytes.h"
#include "base/digest.h"
#include "base/fault_point.h"
#include "base/log.h"
#include "group/on_rank.h"
#include "state/checkpoint_folder.h"
#include "state/checkpoint_mirror.h"
#include "state/model_values.h"

namespace covey {
namespace {

// One slot of one parameter's optimizer state.
struct Slot {
  std::size_t parameter;
  std::size_t index;
  Tensor tensor;
};

std::vector<Slot> slots_in_use(const TrainingState& state, const std::vector<std::int64_t>& updates) {
  std::vector<Slot> slots;
  for (std::size_t parameter = 0; parameter < updates.size(); ++parameter) {
    const auto names = state_names(state.rules[parameter]);
    for (std::size_t index = 0; index < kStateSlots && updates[parameter] > 0; ++index) {
      if (names[index].empty()) continue;
      slots.push_back({parameter, index, state.optimizer->describe(parameter)});
      slots.back().tensor.name += cat("/", names[index]);
    }
  }
  return slots;
}

// A safetensors file that only rank 0 can see.
class SharedFile {
 public:
  SharedFile(const Group& group, const std::filesystem::path& folder, const Manifest& manifest, const std::string& name)
      : group_(group), path_((folder / name).string()) {
    const std::string header = on_rank(group, 0, [&] {
      file_ = CheckpointFolder(folder).open_verified(manifest, name);
      return safetensors::read_header(file_, path_);
    });
    entries_ = safetensors::parse_header(header, manifest.files.at(name).bytes);
  }

  void check_fits(const Tensor& tensor, std::string_view advice) const {
    const auto found = entries_.find(tensor.name);
    if (found == entries_.end()) fail(path_, " has no tensor ", tensor.name, "; ", advice);
    if (const Tensor& saved = found->second.tensor; saved.type() != tensor.type()) {
      fail(path_, " has ", tensor.name, " as ", saved.type(), ", but here it is ", tensor.type());
    }
  }

  [[nodiscard]] bool has(const Tensor& tensor) const {
    const auto found = entries_.find(tensor.name);
    return found != entries_.end() && found->second.tensor.type() == tensor.type();
  }

  void check_has_only(std::span<const Tensor> tensors) const {
    auto rest = entries_;
    for (const Tensor& tensor : tensors) rest.erase(tensor.name);
    if (!rest.empty()) fail(path_, " has a tensor ", rest.begin()->first, " that this model lacks");
  }

  void read(const Tensor& tensor) {
    read_on_rank_zero(tensor);
    group_.broadcast(bytes_);
    copy_from_row_major(bytes_.data(), tensor);
  }

  /// Sends nothing if all other ranks have those values already, as they have a frozen layer's.
  void load_weights(const TrainingState& state, const Tensor& tensor) {
    read_on_rank_zero(tensor);
    if (group_.size() > 1 && is_wanted(state, tensor)) {
      group_.broadcast(bytes_);
    } else if (group_.rank() > 0) {
      read_weights(state, tensor, bytes_.data());
    }
    write_weights(state, tensor, bytes_.data());
  }

 private:
  void read_on_rank_zero(const Tensor& tensor) {
    bytes_.resize(tensor.bytes());
    if (group_.rank() != 0) return;
    file_.seekg(static_cast<std::streamoff>(entries_.at(tensor.name).file_offset));
    if (!file_.read(reinterpret_cast<char*>(bytes_.data()), std::ssize(bytes_))) group_.abort("cannot read " + path_);
  }

  [[nodiscard]] bool is_wanted(const TrainingState& state, const Tensor& tensor) const {
    const std::optional<std::uint32_t> own =
        group_.rank() == 0 ? checksum(as_text(bytes_)) : own_checksum(state, tensor);
    const std::int64_t value = own ? std::int64_t{*own} : -1;
    std::array extremes = {value, -value};
    group_.all_reduce(extremes, Op::max);
    return extremes[0] != -extremes[1];
  }

  Group group_;
  std::string path_;
  std::ifstream file_;
  std::map<std::string, safetensors::Entry> entries_;
  std::vector<std::byte> bytes_;
};

void load_optimizer(SharedFile& file, std::vector<Slot> slots, OptimizerState& optimizer) {
  for (std::size_t parameter = 0; parameter < optimizer.size(); ++parameter) {
    for (std::size_t index = 0; index < kStateSlots; ++index) optimizer.write(parameter, index, {});
  }
  std::vector<std::byte> whole;
  for (Slot& slot : slots) {
    whole.resize(slot.tensor.bytes());
    slot.tensor.data = whole.data();
    file.read(slot.tensor);
    optimizer.write(slot.parameter, slot.index, whole);
  }
}

std::vector<Tensor> without_base(std::vector<Tensor> model, const Manifest& manifest) {
  std::erase_if(model, [&](const Tensor& tensor) { return manifest.base.contains(tensor.name); });
  return model;
}

Manifest write_files(const std::filesystem::path& draft, const TrainingState& state) {
  const OptimizerState& optimizer = *state.optimizer;
  Manifest manifest{.step = state.step, .extra = state.extra};
  std::vector<std::int64_t> updates(optimizer.size());
  for (std::size_t parameter = 0; parameter < updates.size(); ++parameter) {
    manifest.updates[optimizer.describe(parameter).name] = updates[parameter] = optimizer.updates(parameter);
  }
  if (state.sampler != nullptr) {
    manifest.data = {state.sampler->samples(), state.sampler->options().seed, state.sampler->position()};
  }

  manifest.base = hash_unchanged_base(state);
  const std::vector<Tensor> model = without_base(state.model, manifest);
  manifest.files[CheckpointFolder::kModel] =
      safetensors::write(draft / CheckpointFolder::kModel, model,
                         [&](std::size_t index, auto bytes) { read_weights(state, model[index], bytes.data()); });
  fault_point(FaultPoint::save_model_written);
  const std::vector<Slot> slots = slots_in_use(state, updates);
  std::vector<Tensor> tensors(slots.size());
  std::ranges::transform(slots, tensors.begin(), &Slot::tensor);
  for (const auto* more : {&state.others, &state.of_servers}) tensors.insert(tensors.end(), more->begin(), more->end());
  manifest.files[CheckpointFolder::kOptimizer] =
      safetensors::write(draft / CheckpointFolder::kOptimizer, tensors, [&](std::size_t index, auto bytes) {
        if (index >= slots.size()) return copy_to_row_major(tensors[index], bytes.data());
        std::vector<std::byte> in_memory_order(bytes.size());
        optimizer.read(slots[index].parameter, slots[index].index, in_memory_order);
        Tensor whole = tensors[index];
        whole.data = in_memory_order.data();
        copy_to_row_major(whole, bytes.data());
      });
  return manifest;
}

}  // namespace

void save_checkpoint(const std::filesystem::path& folder, const TrainingState& state) {
  Manifest manifest;
  if (!CheckpointFolder(folder).replace([&](const auto& draft) { return manifest = write_files(draft, state); }))
    return log("this worker does not save to ", folder.string(), ", since a new chief has replaced it");
  fault_point(FaultPoint::save_moved);
  checkpoint_mirror::keep(folder, manifest);
}

void load_checkpoint(const std::filesystem::path& named, const Group& group, TrainingState& state) {
  const std::filesystem::path folder = on_rank(group, 0, [&] { return checkpoint_mirror::locate(named).string(); });
  group.barrier();  // Another rank may still be reading this one's state.
  const Manifest manifest = Manifest::from_json(
      on_rank(group, 0, [&] { return CheckpointFolder(folder).read_manifest().to_json(); }), folder.string());
  SharedFile model(group, folder, manifest, CheckpointFolder::kModel);
  const std::vector<Tensor> saved = without_base(state.model, manifest);
  for (const Tensor& tensor : saved) model.check_fits(tensor, "it was saved from another model");
  model.check_has_only(saved);
  check_base(state, manifest, group, named.string());
  // The saved position is rank 0's. Another rank that has its own data starts the same epoch from its beginning.
  const bool has_other_data = state.sampler != nullptr && state.sampler->options().own_data && group.rank() > 0;
  if (state.sampler != nullptr && !has_other_data && manifest.data &&
      manifest.data->samples != state.sampler->samples()) {
    fail(folder.string(), " was saved with a data set of ", manifest.data->samples, " samples, but this one has ",
         state.sampler->samples());
  }

  if (state.optimizer != nullptr) {
    SharedFile file(group, folder, manifest, CheckpointFolder::kOptimizer);
    std::vector<std::int64_t> updates(state.optimizer->size());
    for (std::size_t parameter = 0; parameter < updates.size(); ++parameter) {
      const auto found = manifest.updates.find(state.optimizer->describe(parameter).name);
      if (found != manifest.updates.end()) updates[parameter] = found->second;
    }
    std::vector<Slot> slots = slots_in_use(state, updates);
    for (const Slot& slot : slots) file.check_fits(slot.tensor, "it was saved with another optimizer");
    for (const Tensor& tensor : state.others) file.check_fits(tensor, "its manifest lists one");
    for (const Tensor& tensor : state.others) file.read(tensor);
    for (const Tensor& tensor : state.of_servers) {
      if (file.has(tensor)) file.read(tensor);
    }
    load_optimizer(file, std::move(slots), *state.optimizer);
    for (std::size_t parameter = 0; parameter < updates.size(); ++parameter)
      state.optimizer->set_updates(parameter, updates[parameter]);
  }
  for (const Tensor& tensor : saved) model.load_weights(state, tensor);
  if (state.sampler != nullptr && manifest.data) {
    const auto [epoch, offset] = manifest.data->position;
    state.sampler->resume(manifest.data->seed, {epoch, has_other_data ? 0 : offset});
  }
  state.step = manifest.step;
  state.extra = manifest.extra;
  group.barrier();  // From here on, any rank may read the others' state.
}

std::string read_extra(const std::filesystem::path& folder, const Group& group) {
  return on_rank(group, 0, [&] { return CheckpointFolder(checkpoint_mirror::locate(folder)).read_manifest().extra; });
}

bool has_checkpoint(const std::filesystem::path& folder, const Group& group) {
  return !on_rank(group, 0, [&] {
            return CheckpointFolder(checkpoint_mirror::locate(folder)).can_resume() ? "yes" : "";
          }).empty();
}

}  // namespace covey
