#pragma once

#include "store/store.h"
#include "store/url.h"

namespace covey::store {

/// Connects to a store that lives in three replicated caches. Their names begin with the URL's NAME, or with "covey".
std::shared_ptr<Store> connect_ignite(const Url& url);

}  // namespace covey::store
