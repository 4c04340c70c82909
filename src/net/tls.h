#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>

struct ssl_st;

namespace covey::net {

/// PEM files, for a server that proves itself with a certificate.
struct Certificates {
  std::string authority;  ///< The CA certificates. If it is empty, the system's are used.
  std::string own;        ///< With `own_key`, for a server that asks for the client's.
  std::string own_key;
};

/// One end of a TLS connection over a non-blocking socket. Any thread may call any method.
class Tls {
 public:
  /// TLS 1.3 between two ends that hold `secret`, with fresh keys for each connection and no certificates.
  static std::unique_ptr<Tls> with_secret(int fd, std::string secret, bool accepts);
  /// For a client, which checks that the server's certificate names `host`.
  static std::unique_ptr<Tls> with_certificates(int fd, const std::string& host, const Certificates& files);

  /// Advances the handshake without blocking. Returns true when it is complete, and throws if it fails.
  bool shake_hands();
  /// These work like Socket's. After a short send, the next one must begin with the same bytes.
  std::optional<std::size_t> send_some(std::string_view first, std::string_view second);
  std::optional<std::size_t> receive_some(void* into, std::size_t size);
  /// Whether bytes are waiting here, which poll() cannot see.
  bool has_buffered();

 private:
  Tls(int fd, ssl_st* connection);
  std::optional<std::size_t> stalled_or_ended(int result);

  int fd_;
  std::string secret_;
  std::mutex mutex_;
  std::shared_ptr<ssl_st> connection_;
};

}  // namespace covey::net
