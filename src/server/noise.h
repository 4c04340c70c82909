#pragma once

#include "server/chunks.h"

/// Draws from OpenSSL's generator, which nobody can predict or repeat.
namespace covey::server {

/// Between 0 and 1, and neither of them.
std::vector<double> secure_uniforms(std::size_t count);

/// Normal values in the chunk's type, with zeros in its gap.
Matrix secure_noise(const Chunk& chunk);

}  // namespace covey::server
