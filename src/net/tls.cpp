#include "net/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstdio>

#include "base/text.h"
#include "net/errors.h"

namespace covey::net {
namespace {

using Context = std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)>;

std::string last_problem() {
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "the connection ended";
}

// OpenSSL's own writes to a socket would raise SIGPIPE.
const BIO_METHOD* quiet_writer() {
  static BIO_METHOD* const method = [] {
    BIO_METHOD* made = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "covey");
    BIO_meth_set_write(made, [](BIO* sink, const char* bytes, int size) {
      const auto sent = send(*static_cast<int*>(BIO_get_data(sink)), bytes, size, MSG_NOSIGNAL);
      BIO_clear_retry_flags(sink);
      if (sent < 0 && (errno == EAGAIN || errno == EINTR)) BIO_set_retry_write(sink);
      return static_cast<int>(sent);
    });
    BIO_meth_set_ctrl(made, [](BIO*, int order, long, void*) { return order == BIO_CTRL_FLUSH ? 1L : 0L; });
    return made;
  }();
  return method;
}

Context make_context(int least_version) {
  Context context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  if (!context) fail("OpenSSL offers no TLS: ", last_problem());
  SSL_CTX_set_min_proto_version(context.get(), least_version);
  SSL_CTX_set_mode(context.get(), SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
  return context;
}

unsigned copy_secret(SSL* connection, unsigned char* into, unsigned room) {
  return static_cast<const std::string*>(SSL_get_app_data(connection))->copy(reinterpret_cast<char*>(into), room);
}

SSL_CTX* context_for_secrets() {
  static SSL_CTX* const context = [] {
    SSL_CTX* made = make_context(TLS1_3_VERSION).release();
    SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256");
    SSL_CTX_set_num_tickets(made, 0);
    SSL_CTX_set_psk_client_callback(
        made, [](SSL* connection, const char*, char* name, unsigned name_room, unsigned char* into, unsigned room) {
          std::snprintf(name, name_room, "covey");
          return copy_secret(connection, into, room);
        });
    SSL_CTX_set_psk_server_callback(made, [](SSL* connection, const char*, unsigned char* into, unsigned room) {
      return copy_secret(connection, into, room);
    });
    return made;
  }();
  return context;
}

}  // namespace

Tls::Tls(int fd, ssl_st* connection) : fd_(fd), connection_(connection, SSL_free) {
  if (connection == nullptr) fail("cannot begin TLS: ", last_problem());
  BIO* sink = BIO_new(quiet_writer());
  BIO_set_data(sink, &fd_);
  BIO_set_init(sink, 1);
  SSL_set_bio(connection, BIO_new_socket(fd, BIO_NOCLOSE), sink);
  SSL_set_connect_state(connection);
}

std::unique_ptr<Tls> Tls::with_secret(int fd, std::string secret, bool accepts) {
  std::unique_ptr<Tls> tls(new Tls(fd, SSL_new(context_for_secrets())));
  tls->secret_ = std::move(secret);
  SSL_set_app_data(tls->connection_.get(), &tls->secret_);
  // It trusts no authority, so a server that offers a certificate in place of the secret is refused.
  if (!accepts) SSL_set_verify(tls->connection_.get(), SSL_VERIFY_PEER, nullptr);
  if (accepts) SSL_set_accept_state(tls->connection_.get());
  return tls;
}

std::unique_ptr<Tls> Tls::with_certificates(int fd, const std::string& host, const Certificates& files) {
  const Context context = make_context(TLS1_2_VERSION);
  const auto check = [](int result, const std::string& file) {
    if (result != 1) throw RefusedError(cat("cannot use ", file, " for TLS; it must be a readable PEM file"));
  };
  SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER, nullptr);
  SSL_CTX_set_default_verify_paths(context.get());
  if (!files.authority.empty())
    check(SSL_CTX_load_verify_locations(context.get(), files.authority.c_str(), nullptr), files.authority);
  if (!files.own.empty()) {
    const std::string& key = files.own_key.empty() ? files.own : files.own_key;
    check(SSL_CTX_use_certificate_chain_file(context.get(), files.own.c_str()), files.own);
    check(SSL_CTX_use_PrivateKey_file(context.get(), key.c_str(), SSL_FILETYPE_PEM), key);
  }
  X509_VERIFY_PARAM* expected = SSL_CTX_get0_param(context.get());
  if (X509_VERIFY_PARAM_set1_ip_asc(expected, host.c_str()) != 1)
    X509_VERIFY_PARAM_set1_host(expected, host.data(), host.size());
  return std::unique_ptr<Tls>(new Tls(fd, SSL_new(context.get())));
}

bool Tls::shake_hands() {
  const std::scoped_lock lock(mutex_);
  ERR_clear_error();
  const int result = SSL_do_handshake(connection_.get());
  if (result == 1 || stalled_or_ended(result)) return result == 1;
  if (const auto verdict = SSL_get_verify_result(connection_.get()); verdict != X509_V_OK)
    throw RefusedError(cat("its certificate is refused: ", X509_verify_cert_error_string(verdict)));
  throw ConnectionError("TLS failed: " + last_problem());
}

std::optional<std::size_t> Tls::stalled_or_ended(int result) {
  const int error = SSL_get_error(connection_.get(), result);
  return error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE ? std::optional<std::size_t>(0) : std::nullopt;
}

std::optional<std::size_t> Tls::send_some(std::string_view first, std::string_view second) {
  const std::scoped_lock lock(mutex_);
  ERR_clear_error();
  std::size_t total = 0;
  for (std::string_view rest : {first, second}) {
    for (std::size_t sent = 0; !rest.empty(); rest.remove_prefix(sent), total += sent) {
      if (SSL_write_ex(connection_.get(), rest.data(), rest.size(), &sent) != 1)
        return total > 0 ? total : stalled_or_ended(0);
    }
  }
  return total;
}

std::optional<std::size_t> Tls::receive_some(void* into, std::size_t size) {
  const std::scoped_lock lock(mutex_);
  ERR_clear_error();
  std::size_t total = 0;
  for (std::size_t received = 0; total < size; total += received) {
    if (SSL_read_ex(connection_.get(), static_cast<char*>(into) + total, size - total, &received) != 1)
      return total > 0 ? total : stalled_or_ended(0);
  }
  return total;
}

bool Tls::has_buffered() {
  const std::scoped_lock lock(mutex_);
  return SSL_pending(connection_.get()) > 0;
}

}  // namespace covey::net
