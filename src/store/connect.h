#pragma once

#include <memory>
#include <string>

#include "net/handshake.h"
#include "store/store.h"

namespace covey::store {

/// Returns the store at `url`, sealed with the secret's key. It connects on first use, and again after a failure.
std::shared_ptr<Store> connect(const std::string& url, const net::Secret& secret);

/// Like connect(), but values are read and written exactly as they are stored.
std::shared_ptr<Store> connect_unsealed(const std::string& url, const net::Secret& secret);

}  // namespace covey::store
