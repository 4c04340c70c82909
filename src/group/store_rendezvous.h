#pragma once

#include <functional>
#include <optional>

#include "covey/group.h"

namespace covey {

/// One of PyTorch's stores, which all ranks reach.
struct KeyValueStore {
  std::function<void(const std::string& key, const std::string& value)> set;
  /// It does not wait for a key that is not there.
  std::function<std::optional<std::string>(const std::string& key)> get;
};

/// Returns once all ranks are there. Rank 0 hands a key out, unless the options have one. The store may still hold what
/// earlier workers of the job left under the same `purpose`. `own_address` leads to this host, or is empty.
std::shared_ptr<Rendezvous> make_store_rendezvous(const GroupOptions& options, KeyValueStore store,
                                                  const std::string& purpose, std::string own_address);

}  // namespace covey
