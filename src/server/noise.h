#pragma once

#include "server/chunks.h"

/// These functions draw from OpenSSL's generator, which nobody can predict or repeat.
namespace covey::server {

/// Returns values in the open interval from 0 to 1.
std::vector<double> secure_uniforms(std::size_t count);

/// Returns normally distributed values in the chunk's type, with zeros in its padding.
Matrix secure_noise(const Chunk& chunk);

}  // namespace covey::server
