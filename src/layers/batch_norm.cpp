#include "layers/batch_norm.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace covey::batch_norm {

double merge_moments(const Group& group, double count, std::span<double> mean, std::span<double> variance) {
  const std::size_t channels = mean.size();
  std::vector<double> sums(2 * channels + 1);
  for (std::size_t channel = 0; channel < channels && count > 0; ++channel) {
    sums[channel] = count * mean[channel];
    sums[channels + channel] = count * (variance[channel] + mean[channel] * mean[channel]);
  }
  sums.back() = count;
  group.all_reduce(sums);
  const double total = sums.back();
  if (std::isnan(total)) return std::max(count, 2.0);  // A worker was lost, and the step will be redone.
  if (total < 2) fail("batch norm needs more than 1 value per channel in the global batch, and got ", total);
  for (std::size_t channel = 0; channel < channels; ++channel) {
    mean[channel] = sums[channel] / total;
    variance[channel] = std::max(sums[channels + channel] / total - mean[channel] * mean[channel], 0.0);
  }
  return total;
}

void merge_gradient_sums(const Group& group, double weight, double total_count, std::span<double> sums) {
  for (double& sum : sums) sum = weight > 0 ? sum * weight : 0;
  group.all_reduce(sums);
  for (double& sum : sums) sum = weight > 0 ? sum / (weight * total_count) : 0;
}

}  // namespace covey::batch_norm
