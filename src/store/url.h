#pragma once

#include "net/address.h"
#include "net/tls.h"

namespace covey::store {

constexpr int kEmbeddedPort = 29400;

/// covey://HOST[:PORT], or ignite[s]://[USER[:PASSWORD]@]A[:PORT],B,C[/NAME][?ca=FILE&cert=FILE&key=FILE].
struct Url {
  bool is_ignite = false;
  std::vector<net::Endpoint> nodes;
  std::string name;
  std::string user;
  std::string password;  ///< By default COVEY_IGNITE_PASSWORD.
  std::optional<net::Certificates> tls;

  static Url parse(std::string_view text);
  /// Returns the URL without the user and password.
  [[nodiscard]] std::string text() const;
  /// Returns the complete URL, in a form that also works from another working folder.
  [[nodiscard]] std::string whole_text() const;
};

}  // namespace covey::store
