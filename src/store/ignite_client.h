#pragma once

#include "store/ignite_wire.h"
#include "store/store.h"
#include "store/url.h"

namespace covey::store::ignite {

enum class Operation : std::int16_t {
  get = 1000,
  put = 1001,
  put_if_absent = 1002,
  put_all = 1004,
  replace_if_equals = 1010,
  remove_key = 1016,
  remove_if_equals = 1017,
  remove_all = 1019,
  get_size = 1020,
  get_or_create_cache = 1054,
  partitions = 1101,
  scan = 2000,
  next_page = 2001,
  get_binary_type = 3002,
  node_endpoints = 5102
};

class NoSuchCache : public Error {
 public:
  using Error::Error;
};

struct Row {
  Fields key;
  Fields value;
};

/// A connection to one node at a time, over version 1.7 of Ignite's thin-client protocol. When that node fails, it
/// goes on with the next address. One thread at a time may call it.
class IgniteClient {
 public:
  explicit IgniteClient(Url url) : url_(std::move(url)) {}

  /// Sends a request and returns the answer. The request must be idempotent, because it is retried after a failure.
  std::string ask(Operation operation, const Writer& request);
  /// Begins a request about a cache. If `lease` is above 0, what the request writes expires after that many seconds.
  static Writer about(const std::string& cache, double lease = 0);

  /// Creates the cache unless it exists. Every node has all of a `replicated` one; otherwise each entry has one backup.
  void create_cache(const std::string& name, bool replicated);
  /// Returns the rows of one partition, or of all if `partition` is negative.
  std::vector<Row> scan(const std::string& cache, int partition = -1);

  [[nodiscard]] const std::string& own_address() const { return own_address_; }

 private:
  template <class Action>
  auto on_some_node(Action action);
  void connect(const net::Endpoint& node);
  void shake_hands();
  std::string exchange(Operation operation, const Writer& request);
  const BinaryType& find_type(std::int32_t type, std::int32_t schema);

  Url url_;
  std::size_t current_ = 0;
  net::Socket socket_;
  std::string own_address_;
  std::int64_t requests_ = 0;
  std::map<std::int32_t, BinaryType> types_;
};

}  // namespace covey::store::ignite
