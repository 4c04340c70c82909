#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace covey {

std::string random_bytes(std::size_t count);
std::string to_hex(std::string_view bytes);
/// Returns nothing unless `text` is pairs of hexadecimal digits.
std::optional<std::string> from_hex(std::string_view text);
std::string hmac_sha256(std::string_view key, std::string_view message);
bool equal_secrets(std::string_view left, std::string_view right);

/// AES-256-GCM. Only a holder of `key` can read the result, and it opens only under the same `label`.
std::string seal(std::string_view key, std::string_view label, std::string_view plain);
std::optional<std::string> unseal(std::string_view key, std::string_view label, std::string_view sealed);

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
