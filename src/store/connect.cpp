#include "store/connect.h"

#include "store/embedded.h"
#include "store/ignite.h"
#include "store/sealed.h"

namespace covey::store {

std::shared_ptr<Store> connect(const std::string& url, const net::Secret& secret) {
  return sealed(connect_unsealed(url, secret), secret.key);
}

std::shared_ptr<Store> connect_unsealed(const std::string& url, const net::Secret& secret) {
  const Url parsed = Url::parse(url);
  return parsed.is_ignite ? connect_ignite(parsed) : connect_embedded(parsed.nodes.front(), secret);
}

}  // namespace covey::store
