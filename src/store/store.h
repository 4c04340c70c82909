#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/elements.h"
#include "covey/error.h"
#include "net/handshake.h"

/// The key-value store in which processes agree on jobs, nodes and membership. It has compare-and-swap, and leases.
namespace covey::store {

enum class Table : std::uint8_t {
  live,     ///< Small records that are listed often.
  history,  ///< Small records that are listed rarely.
  blobs     ///< Large values, which are never listed or swapped.
};

using Value = std::optional<std::string>;
using Listing = std::map<std::string, std::string>;

constexpr std::size_t kMaxValueBytes = 8 * kMiB;
constexpr std::size_t kMaxListingBytes = 256 * kMiB;

/// The store is down or out of reach. The call may have taken effect, and a later one may work.
class Unavailable : public Error {
 public:
  using Error::Error;
};

/// Any thread may call any method. A record with a `lease` expires unless it is written again within that many seconds,
/// by the store's own clock.
class Store {
 public:
  virtual ~Store() = default;

  virtual Value get(Table table, const std::string& key) = 0;
  /// An empty `value` removes the record.
  virtual void put(Table table, const std::string& key, const Value& value, double lease = 0) = 0;
  /// Writes `desired` only if the record is `expected`.
  virtual bool swap(Table table, const std::string& key, const Value& expected, const Value& desired,
                    double lease = 0) = 0;
  virtual Listing list(Table table, const std::string& prefix) = 0;

  /// Returns the local address of the connection to the store. It is empty until a store on another host is reached.
  virtual std::string own_address() { return ""; }
};

/// Changes a record atomically. `change` may run several times, and may find its own change already made.
Value update(Store& store, Table table, const std::string& key, const std::function<Value(const Value&)>& change);

}  // namespace covey::store
