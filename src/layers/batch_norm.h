#pragma once

#include <span>

#include "covey/group.h"

/// The two exchanges of synchronised batch norm. Adapters compute the local sums and apply the results.
namespace covey::batch_norm {

/// Replaces this worker's mean and biased variance of each channel, over `count` values, with those over all workers.
/// Returns the count over all workers.
double merge_moments(const Group& group, double count, std::span<double> mean, std::span<double> variance);

/// `sums` holds this worker's sums of dy and of dy * normalised x. They are replaced with the means that the input's
/// gradient needs. `weight` is LocalGradients::pass_weight(): each worker's gradients are multiplied by their weight
/// later, so the others' part is divided by it here.
void merge_gradient_sums(const Group& group, double weight, double total_count, std::span<double> sums);

}  // namespace covey::batch_norm
