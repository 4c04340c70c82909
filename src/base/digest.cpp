#include "base/digest.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <zlib.h>

#include "base/text.h"

namespace covey {
namespace {

constexpr std::size_t kDigestBytes = 32;

unsigned char* raw(std::string& bytes) { return reinterpret_cast<unsigned char*>(bytes.data()); }
const unsigned char* raw(std::string_view bytes) { return reinterpret_cast<const unsigned char*>(bytes.data()); }

}  // namespace

std::string random_bytes(std::size_t count) {
  std::string bytes(count, '\0');
  if (RAND_bytes(raw(bytes), static_cast<int>(count)) != 1) fail("the system's random generator failed");
  return bytes;
}

std::string to_hex(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const char byte : bytes) {
    const auto value = static_cast<unsigned char>(byte);
    text += {kDigits[value / 16], kDigits[value % 16]};
  }
  return text;
}

std::string hmac_sha256(std::string_view key, std::string_view message) {
  std::string mac(kDigestBytes, '\0');
  const std::string terminated_key(key);  // OpenSSL refuses the null pointer of an empty view.
  if (HMAC(EVP_sha256(), terminated_key.c_str(), static_cast<int>(key.size()), raw(message), message.size(), raw(mac),
           nullptr) == nullptr) {
    fail("OpenSSL offers no HMAC-SHA256");
  }
  return mac;
}

bool equal_secrets(std::string_view left, std::string_view right) {
  return left.size() == right.size() && CRYPTO_memcmp(left.data(), right.data(), left.size()) == 0;
}

std::uint32_t checksum(std::string_view bytes) {
  return static_cast<std::uint32_t>(crc32_z(0, raw(bytes), bytes.size()));
}

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  if (EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr) != 1) fail("OpenSSL offers no SHA-256");
}

Sha256& Sha256::add(std::string_view bytes) {
  EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
  return *this;
}

std::string Sha256::hex() {
  std::string digest(kDigestBytes, '\0');
  EVP_DigestFinal_ex(context_.get(), raw(digest), nullptr);
  return to_hex(digest);
}

}  // namespace covey
