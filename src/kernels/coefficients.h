#pragma once

#include "kernels/rule.h"

namespace covey::kernels {

/// A rule's settings as one update uses them, for arithmetic in `T`. A number in a name refers to a slot of state.
template <class T>
struct Coefficients {
  Rule::Kind kind = Rule::Kind::none;
  bool uses[kStateSlots] = {};  // A GPU cannot call the methods of std::array.
  bool nesterov = false;
  T decay = 0;
  T shrink = 1;
  T rate = 0;
  T eps = 0;
  T keep1 = 0;
  T take1 = 0;
  T keep2 = 0;
  T take2 = 0;
  T initial = 0;
};

/// `step` is the number of this update, counted from 1.
template <class T>
Coefficients<T> coefficients_of(const Rule& rule, std::int64_t step);

}  // namespace covey::kernels
