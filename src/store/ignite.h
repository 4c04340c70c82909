#pragma once

#include "store/store.h"
#include "store/url.h"

namespace covey::store {

/// In three replicated caches, whose names begin with the address's NAME, or with "covey".
std::shared_ptr<Store> connect_ignite(const Url& url);

}  // namespace covey::store
