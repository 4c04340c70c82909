#include "server/noise.h"

#include <cmath>
#include <numbers>

#include "base/bytes.h"
#include "base/digest.h"
#include "kernels/reduce.h"

namespace covey::server {

std::vector<double> secure_uniforms(std::size_t count) {
  const std::string bytes = random_bytes(count * sizeof(std::uint64_t));
  Reader reader(bytes);
  std::vector<double> values(count);
  for (double& value : values) value = (static_cast<double>(reader.get<std::uint64_t>() >> 12U) + 0.5) * 0x1p-52;
  return values;
}

Matrix secure_noise(const Chunk& chunk) {
  std::vector<double> values = secure_uniforms(chunk.count());
  for (std::size_t i = 0; i < values.size(); i += 2) {  // This is the Box-Muller transform.
    const double radius = std::sqrt(-2 * std::log(values[i]));
    const double angle = 2 * std::numbers::pi * values[i + 1];
    values[i] = radius * std::cos(angle);
    values[i + 1] = radius * std::sin(angle);
  }
  std::ranges::fill(std::span(values).subspan(chunk.filled / size_of(chunk.dtype)), 0);
  Matrix noise = Matrix::allocate(1, values.size(), chunk.dtype);
  if (chunk.dtype == DType::float64) {
    std::ranges::copy(values, noise.as<double>().begin());
  } else if (is_half(chunk.dtype)) {
    kernels::narrow(chunk.dtype, std::vector<float>(values.begin(), values.end()).data(), noise.data, values.size());
  } else {
    std::ranges::copy(values, noise.as<float>().begin());
  }
  return noise;
}

}  // namespace covey::server
