#pragma once

#include "config/model_description.h"
#include "covey/group.h"
#include "covey/training.h"

namespace covey {

/// A line for each thing that all workers must have alike.
std::string summarise(const ModelDescription& model, const TrainingOptions& options);

/// Collective. Every rank throws the same error, which quotes the first difference from rank 0's summary.
void check_same_model(const Group& group, const std::string& own);

/// The same, but only a rank that differs throws.
void check_model_of_rank_zero(const Group& group, const std::string& own);

}  // namespace covey
