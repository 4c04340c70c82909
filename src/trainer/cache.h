#pragma once

#include "trainer/samples.h"

/// Samples in a cache of Ignite. A row is a map or an object. Its numbers, arrays included, are the inputs in their
/// order, but for the targets and for "shape", which is the inputs'.
namespace covey::trainer {

/// Fills `columns` in if it is empty, and otherwise follows it.
Samples read_cache(const std::string& source, const DataPlan& plan, Task task, Columns& columns);

}  // namespace covey::trainer
