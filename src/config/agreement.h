#pragma once

#include "config/model_description.h"
#include "covey/group.h"
#include "covey/training.h"

namespace covey {

/// Returns one line for each thing on which all workers must agree.
std::string summarise(const ModelDescription& model, const TrainingOptions& options);

/// Collective. Every rank throws the same error, which quotes the first difference from rank 0's summary.
void check_same_model(const Group& group, const std::string& own);

/// Collective. Makes the same check, but only a rank that differs from rank 0 throws.
void check_model_of_rank_zero(const Group& group, const std::string& own);

}  // namespace covey
