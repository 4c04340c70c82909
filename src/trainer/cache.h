#pragma once

#include "trainer/samples.h"

/// Reads samples from an Ignite cache. A row is a map or an object, whose numbers and arrays are the inputs, in order.
/// The exceptions are the targets, and the field "shape", which gives the inputs' shape.
namespace covey::trainer {

/// Fills `columns` in if it is empty, and otherwise follows it.
Samples read_cache(const std::string& source, const DataPlan& plan, Task task, Columns& columns);

}  // namespace covey::trainer
