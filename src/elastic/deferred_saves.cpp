#include "elastic/deferred_saves.h"

#include "base/bytes.h"
#include "base/digest.h"
#include "base/elements.h"
#include "step/fingerprints.h"

namespace covey {

namespace fs = std::filesystem;

void DeferredSaves::add(const fs::path& folder, TrainingState state) {
  auto save = std::make_unique<Save>(fs::absolute(folder), std::move(state));
  const std::byte* const weights = arena_.data(Arena::weights);
  for (std::vector<Tensor>* tensors : {&save->state.model, &save->state.others}) {
    for (Tensor& tensor : *tensors) {
      if (!std::less<>()(tensor.data, weights) && std::less<>()(tensor.data, weights + arena_.bytes())) continue;
      tensor.data = save->copies.emplace_back(tensor.data, tensor.data + tensor.bytes()).data();
    }
  }
  if (const Sampler* sampler = save->state.sampler) {
    save->sampler =
        std::make_unique<Sampler>(0, 1, sampler->samples(), SamplerOptions{.seed = sampler->options().seed});
    save->sampler->seek(sampler->position());
    save->state.sampler = save->sampler.get();
  }
  save->fingerprint = fingerprint();
  forget(folder);
  saves_.push_back(std::move(save));
}

void DeferredSaves::forget(const fs::path& folder) {
  std::erase_if(saves_, [whole = fs::absolute(folder)](const auto& save) { return save->folder == whole; });
}

std::uint64_t DeferredSaves::fingerprint() const {
  std::uint64_t print = Fingerprints::of({arena_.data(Arena::weights), arena_.bytes()});
  for (std::size_t parameter = 0; parameter < arena_.size(); ++parameter) {
    print = mix(print, optimizer_.updates(parameter));
    for (std::size_t slot = 0; slot < kStateSlots && optimizer_.updates(parameter) > 0; ++slot) {
      const std::span<const std::byte> bytes = optimizer_.of(parameter, slot);
      const std::size_t in_whole_lines = bytes.size() / kCacheLine * kCacheLine;
      print = mix(print, Fingerprints::of(bytes.first(in_whole_lines)));
      print = mix(print, checksum(as_text(bytes.subspan(in_whole_lines))));
    }
  }
  return print;
}

}  // namespace covey
