#pragma once

#include <memory>
#include <string>

#include "store/store.h"

namespace covey::store {

/// Wraps `store` so that every value is encrypted and authenticated with `key`. A value that was written with another
/// key, or copied from another record, reads as absent.
std::shared_ptr<Store> sealed(std::shared_ptr<Store> store, std::string key);

}  // namespace covey::store
