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

constexpr std::size_t kSaltBytes = 16;
constexpr std::size_t kTagBytes = 16;

// Each value has a cipher key of its own, so no nonce can repeat however many are sealed.
std::optional<std::string> run_cipher(std::string_view key, std::string_view label, std::string_view salt,
                                      std::string_view input, std::string& tag, bool seals) {
  const std::string own_key = hmac_sha256(key, cat("seal", salt, label));
  const std::string nonce(12, '\0');
  const std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> cipher(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free);
  if (EVP_CipherInit_ex(cipher.get(), EVP_aes_256_gcm(), nullptr, raw(own_key), raw(nonce), seals ? 1 : 0) != 1)
    fail("OpenSSL offers no AES-256-GCM");
  std::string output(input.size(), '\0');
  int length = 0;
  if (!input.empty()) EVP_CipherUpdate(cipher.get(), raw(output), &length, raw(input), static_cast<int>(input.size()));
  if (!seals) EVP_CIPHER_CTX_ctrl(cipher.get(), EVP_CTRL_GCM_SET_TAG, kTagBytes, tag.data());
  if (EVP_CipherFinal_ex(cipher.get(), raw(output), &length) != 1) return std::nullopt;
  if (seals) EVP_CIPHER_CTX_ctrl(cipher.get(), EVP_CTRL_GCM_GET_TAG, kTagBytes, tag.data());
  return output;
}

}  // namespace

std::string seal(std::string_view key, std::string_view label, std::string_view plain) {
  const std::string salt = random_bytes(kSaltBytes);
  std::string tag(kTagBytes, '\0');
  const auto body = run_cipher(key, label, salt, plain, tag, true);
  if (!body) fail("OpenSSL could not encrypt");
  return salt + tag + *body;
}

std::optional<std::string> unseal(std::string_view key, std::string_view label, std::string_view sealed) {
  if (sealed.size() < kSaltBytes + kTagBytes) return std::nullopt;
  std::string tag(sealed.substr(kSaltBytes, kTagBytes));
  return run_cipher(key, label, sealed.substr(0, kSaltBytes), sealed.substr(kSaltBytes + kTagBytes), tag, false);
}

std::optional<std::string> from_hex(std::string_view text) {
  if (text.size() % 2 != 0) return std::nullopt;
  std::string bytes(text.size() / 2, '\0');
  for (std::size_t index = 0; index < bytes.size(); ++index) {
    const char* const pair = text.data() + 2 * index;
    if (std::from_chars(pair, pair + 2, raw(bytes)[index], 16).ptr != pair + 2) return std::nullopt;
  }
  return bytes;
}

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
