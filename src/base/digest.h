#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace covey {

std::string random_bytes(std::size_t count);
std::string to_hex(std::string_view bytes);
std::string hmac_sha256(std::string_view key, std::string_view message);
bool equal_secrets(std::string_view left, std::string_view right);

/// CRC-32: quick, and the same in every build. It detects accidents, not tampering.
std::uint32_t checksum(std::string_view bytes);

class Sha256 {
 public:
  Sha256();
  Sha256& add(std::string_view bytes);
  std::string hex();

 private:
  std::shared_ptr<evp_md_ctx_st> context_;
};

}  // namespace covey
