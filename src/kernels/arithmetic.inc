// The optimizers' arithmetic, which the CPU's kernels and the GPU's both include. `V` is lanes of `T`, and the includer
// gives splat(), Add(), Sub(), Mul(), Div(), Sqrt(), Max() and the qualifiers COVEY_LANES.
//
// Several workers may apply the same update, so nothing's bits may depend on the machine: there is no FMA.

template <class V>
COVEY_LANES V add_product(V left, V right, V to) {
  return Add(to, Mul(left, right));
}

template <class V>
COVEY_LANES V subtract_product(V left, V right, V from) {
  return Sub(from, Mul(left, right));
}

// It equals `with.uses[slot]`, but most cases are known at compile time.
template <Rule::Kind kKind, class T>
COVEY_LANES bool uses(const Coefficients<T>& with, int slot) {
  if (kKind == Rule::Kind::adam) return slot < 2 || with.uses[slot];
  if (kKind == Rule::Kind::rmsprop) return slot == 0 || with.uses[slot];
  return slot == 0 && with.uses[slot];
}

// Returns the updated weight, and advances the three slots of state. AdamW counts as Adam.
template <Rule::Kind kKind, class T, class V>
COVEY_LANES V next_weight(const Coefficients<T>& with, V gradient, V weight, V& first, V& second, V& third) {
  if (with.decay != 0) gradient = add_product(weight, splat(with.decay), gradient);
  const V taken = Mul(gradient, splat(with.take1));
  V direction = gradient;
  if constexpr (kKind == Rule::Kind::sgd) {
    if (with.uses[0]) {
      first = add_product(first, splat(with.keep1), taken);
      direction = with.nesterov ? add_product(first, splat(with.keep1), gradient) : first;
    }
  } else if constexpr (kKind == Rule::Kind::adam) {
    first = add_product(first, splat(with.keep1), taken);
    second = add_product(second, splat(with.keep2), Mul(Mul(gradient, splat(with.take2)), gradient));
    if (with.uses[2]) third = Max(second, third);
    direction = Div(first, Add(Sqrt(with.uses[2] ? third : second), splat(with.eps)));
    weight = Mul(weight, splat(with.shrink));
  } else if constexpr (kKind == Rule::Kind::adagrad) {
    first = Add(add_product(gradient, gradient, splat(with.initial)), first);
    direction = Div(gradient, Add(Sqrt(first), splat(with.eps)));
  } else {
    first = add_product(first, splat(with.keep1), Mul(taken, gradient));
    if (with.uses[2]) third = add_product(third, splat(with.keep1), taken);
    direction = Div(gradient, Add(Sqrt(with.uses[2] ? subtract_product(third, third, first) : first), splat(with.eps)));
    if (with.uses[1]) direction = second = add_product(second, splat(with.keep2), direction);
  }
  return subtract_product(direction, splat(with.rate), weight);
}
