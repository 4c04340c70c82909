#pragma once

#include "strategy/strategy.h"

namespace covey::python {

/// A strategy as Python holds it. It is shared so that it can outlive the interpreter.
struct Engine {
  std::shared_ptr<Strategy> strategy;
  FrozenBase base;
};

}  // namespace covey::python
