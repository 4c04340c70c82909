// The arithmetic of the int8 form, which the CPU's kernels and the GPU's both include, as they do arithmetic.inc.

// `poison` is 0, or NaN if a value of the run is not finite. The floor keeps the scale's inverse finite.
COVEY_LANES float scale_for(float largest, float poison) {
  return (largest > 1e-30F ? largest : 1e-30F) / 127 + poison;
}

// The caller rounds the result to the nearest integer.
template <class V>
COVEY_LANES V in_steps(V values, float scale) {
  return Mul(values, splat(1 / scale));
}

template <class V>
COVEY_LANES V from_steps(V steps, float scale) {
  return Mul(steps, splat(scale));
}
