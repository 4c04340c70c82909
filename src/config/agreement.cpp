#include "config/agreement.h"

#include "base/digest.h"
#include "base/text.h"
#include "config/settings.h"
#include "exchange/compression.h"
#include "group/on_rank.h"

namespace covey {

namespace {

[[noreturn]] void refuse_difference(const Group& group, const std::string& of_first, int rank,
                                    const std::string& of_other) {
  const auto first = split(of_first, '\n');
  const auto second = split(of_other, '\n');
  const auto [ours, theirs] = std::ranges::mismatch(first, second);
  if (ours == first.end() || theirs == second.end()) fail("the workers' models differ");
  fail("the workers' models or options differ: ", group.communicator()->name(0), " has ", *ours, ", but ",
       group.communicator()->name(rank), " has ", *theirs);
}

}  // namespace

std::string summarise(const ModelDescription& model, const TrainingOptions& options) {
  std::string summary = cat("strategy ", options.strategy, ", combine ", static_cast<int>(options.combine),
                            ", clip_norm ", options.clip_norm, ", sync_batch_norm ", options.sync_batch_norm,
                            ", overlap_forward ", model.overlap_forward, ", shares [", join(options.shares),
                            "], mesh '", options.mesh, "', compression ", kind_of(options.compression).name);
  summary += describe_settings(options);
  for (const auto& [pattern, choice] : options.layout) summary += cat("\nthe layout ", pattern, " = ", choice);
  for (const LayerDescription& layer : model.layers) summary += cat("\na layer ", layer.name);
  for (const auto* tensors : {&model.parameters, &model.buffers}) {
    for (const Tensor& tensor : *tensors) {
      summary += cat("\n", tensor.name, " as ", tensor.type());
      if (tensor.data == nullptr && tensor.count() > 0) summary += " with no values";
      if (!tensor.strides.empty()) summary += cat(" with strides [", join(tensor.strides), "]");
    }
  }
  return summary + "\nnothing more";
}

void check_same_model(const Group& group, const std::string& own) {
  std::array hash = {checksum(own)};
  std::vector<std::uint32_t> hashes(group.size());
  group.all_gather(hash, hashes);
  const auto other = std::ranges::find_if(hashes, [&](std::uint32_t value) { return value != hashes[0]; });
  if (other == hashes.end()) return;
  const int rank = static_cast<int>(other - hashes.begin());
  const std::string of_first = on_rank(group, 0, [&] { return own; });
  refuse_difference(group, of_first, rank, on_rank(group, rank, [&] { return own; }));
}

void check_model_of_rank_zero(const Group& group, const std::string& own) {
  const std::string of_first = on_rank(group, 0, [&] { return own; });
  if (of_first != own) refuse_difference(group, of_first, group.rank(), own);
}

}  // namespace covey
