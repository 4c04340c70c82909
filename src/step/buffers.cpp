#include "step/buffers.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstring>

#include "base/elements.h"
#include "base/listing.h"
#include "base/log.h"
#include "base/text.h"
#include "kernels/reduce.h"

namespace covey {
namespace {

std::size_t padded(const Tensor& tensor) { return round_up(tensor.bytes(), kCacheLine); }

// These are batch norm's buffers under PyTorch's and Keras's names, for which the default rule is right.
bool is_running_statistic(std::string_view name) {
  constexpr std::array kEndings = {"running_mean", "running_var", "num_batches_tracked", "moving_mean",
                                   "moving_variance"};
  return std::ranges::any_of(kEndings, [&](std::string_view ending) { return name.ends_with(ending); });
}

}  // namespace

Buffers::Buffers(Group group, std::vector<Tensor> tensors,
                 const std::vector<std::pair<std::string, std::string>>& rules)
    : group_(std::move(group)), tensors_(std::move(tensors)), agreed_(tensors_.size()) {
  for (const Tensor& tensor : tensors_)
    merges_.push_back(is_running_statistic(tensor.name) ? Merge::mean : Merge::unchosen);
  for (const auto& [pattern, rule] : rules) {
    const auto merge = parse_choice<Merge>("rule for buffers", rule, std::array{"mean", "sum", "min", "max", "first"});
    bool matched = false;
    for (std::size_t index = 0; index < size(); ++index) {
      const Tensor& tensor = tensors_[index];
      if (fnmatch(pattern.c_str(), tensor.name.c_str(), 0) != 0) continue;
      if (merge == Merge::sum && is_half(tensor.dtype))
        fail("buffer ", tensor.name, " is ", tensor.type(), ", which is too coarse for a sum; make it float32");
      merges_[index] = merge;
      matched = true;
    }
    if (!matched) fail("buffers names '", pattern, "', and the model has no such buffer");
  }
  std::size_t bytes = 0;
  for (const Tensor& tensor : tensors_) {
    group_.broadcast(tensor.span());
    bytes += padded(tensor);
  }
  gathered_ = net::Memory::make_private(bytes * group_.size());
  remember();
}

void Buffers::let_go() {
  for (std::size_t index = 0; index < size(); ++index) tensors_[index].data = agreed_[index].data();
}

void Buffers::remember() {
  for (std::size_t index = 0; index < size() && group_.size() > 1; ++index) {
    agreed_[index].assign(tensors_[index].span().begin(), tensors_[index].span().end());
  }
}

void Buffers::find_changed(std::span<std::uint8_t> changed) const {
  for (std::size_t index = 0; index < size(); ++index) {
    const auto& agreed = agreed_[index];
    changed[index] = !agreed.empty() && std::memcmp(agreed.data(), tensors_[index].data, agreed.size()) != 0;
  }
}

void Buffers::merge(std::span<const std::span<const std::uint8_t>> changed, std::span<const double> weights) {
  const auto for_each_changed = [&](auto body) {
    std::size_t offset = 0;
    for (std::size_t index = 0; index < size(); ++index) {
      if (std::ranges::none_of(changed, [&](const auto& flags) { return flags[index] != 0; })) continue;
      body(index, offset);
      offset += padded(tensors_[index]);
    }
    return offset;
  };
  const std::size_t block = for_each_changed([](std::size_t, std::size_t) {});
  if (block == 0) return;
  std::byte* const own = gathered_->data() + group_.rank() * block;
  for_each_changed(
      [&](std::size_t index, std::size_t offset) { std::ranges::copy(tensors_[index].span(), own + offset); });
  group_.all_gather(std::span(own, block), std::span(gathered_->data(), block * group_.size()));

  std::vector<std::string> unchosen;
  for_each_changed([&](std::size_t index, std::size_t offset) {
    const Tensor& tensor = tensors_[index];
    terms_.clear();
    const bool is_weighed =
        merges_[index] != Merge::sum && merges_[index] != Merge::min && merges_[index] != Merge::max;
    double total = 0;
    bool alike = true;  // If all terms are alike, the mean is exactly that value, infinities included.
    for (std::size_t rank = 0; rank < changed.size(); ++rank) {
      if (changed[rank][index] == 0 || weights[rank] < 0 || (weights[rank] == 0 && is_weighed)) continue;
      terms_.push_back({gathered_->data() + rank * block + offset, weights[rank]});
      total += weights[rank];
      alike = alike && std::memcmp(terms_.front().values, terms_.back().values, tensor.bytes()) == 0;
    }
    if (!alike && merges_[index] == Merge::unchosen) {
      unchosen.push_back(tensor.name);
      merges_[index] = Merge::mean;
    }
    if (!terms_.empty()) {
      const bool combines = merges_[index] == Merge::sum || !alike;
      if (combines) combine(index, total, own + offset);
      std::copy_n(combines ? own + offset : terms_.front().values, tensor.bytes(), agreed_[index].begin());
    }
    if (tensor.data != agreed_[index].data()) std::ranges::copy(agreed_[index], tensor.data);
  });
  if (!unchosen.empty()) tell_of_unchosen(unchosen);
}

void Buffers::combine(std::size_t index, double total_weight, std::byte* result) const {
  const Tensor& tensor = tensors_[index];
  const Merge merge = merges_[index];
  if (merge == Merge::mean && is_float(tensor.dtype)) {
    const std::size_t count = padded(tensor) / size_of(tensor.dtype);
    return kernels::combine({.dtype = tensor.dtype, .count = count, .terms = terms_, .scale = 1 / total_weight},
                            std::array{result});
  }
  if (merge == Merge::sum) refuse_common_fall(index);
  std::vector<std::byte> merged(terms_.front().values, terms_.front().values + tensor.bytes());
  for (const kernels::Term& term : std::span(terms_).subspan(1)) {
    if (merge == Merge::min || merge == Merge::max)
      kernels::reduce(tensor.dtype, merge == Merge::min ? Op::min : Op::max, merged.data(), term.values,
                      tensor.count());
    if (merge != Merge::sum) continue;
    visit_native(tensor.dtype, [&]<class T>(T) {
      const auto* const before = reinterpret_cast<const T*>(agreed_[index].data());
      for (std::size_t element = 0; element < tensor.count(); ++element)
        reinterpret_cast<T*>(merged.data())[element] +=
            reinterpret_cast<const T*>(term.values)[element] - before[element];
    });
  }
  std::ranges::copy(merged, result);
}

// A reset or a decay is one change, which a sum would count once for each worker.
void Buffers::refuse_common_fall(std::size_t index) const {
  const Tensor& tensor = tensors_[index];
  const auto has_fallen = [&](const kernels::Term& term) {
    return visit_native(tensor.dtype, [&]<class T>(T) {
      const std::span now(reinterpret_cast<const T*>(term.values), tensor.count());
      const std::span before(reinterpret_cast<const T*>(agreed_[index].data()), tensor.count());
      return !std::ranges::equal(now, before, std::ranges::greater_equal());
    });
  };
  if (std::ranges::count_if(terms_, has_fallen) > 1) {
    fail("buffer ", tensor.name,
         " has fallen on several workers, and the rule sum is for counts that only grow; reset it on rank 0 alone");
  }
}

void Buffers::tell_of_unchosen(const std::vector<std::string>& names) const {
  constexpr std::size_t kListed = 6;
  if (group_.rank() != 0) return;
  log("the workers change these buffers differently: ", some_of(names, kListed),
      ". After each step they become the workers' mean, or the first worker's value if they hold integers. For a count "
      "or a range, choose sum, min or max, as in buffers={\"",
      names[0], "\": \"sum\"}");
}

}  // namespace covey
