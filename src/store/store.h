#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/elements.h"
#include "covey/error.h"
#include "net/handshake.h"

/// Where jobs, nodes and memberships are agreed: records that can be compared and swapped, and held under a lease.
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

/// Any thread may call any method. A record with a `lease` goes unless it is written again within so many seconds, by
/// the store's own clock.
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

  /// This host's address on its way to the store, if that is on another host and has been reached.
  virtual std::string own_address() { return ""; }
};

/// Sealed with the secret's key. It connects on first use, and again after a failure.
std::shared_ptr<Store> connect(const std::string& url, const net::Secret& secret);

std::shared_ptr<Store> connect_unsealed(const std::string& url, const net::Secret& secret);

/// Encrypts and authenticates every value. One that was not written with `key` under its own name counts as absent.
std::shared_ptr<Store> sealed(std::shared_ptr<Store> store, std::string key);

/// Changes a record in one piece. `change` may run several times, and may find its own change already made.
Value update(Store& store, Table table, const std::string& key, const std::function<Value(const Value&)>& change);

}  // namespace covey::store
